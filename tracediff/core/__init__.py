"""What every layer shares: errors, values, graph records, files, Source and Report."""
