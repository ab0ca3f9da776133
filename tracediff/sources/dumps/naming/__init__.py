"""Which of a dump's entries holds which tensor."""
