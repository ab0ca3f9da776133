//! Writes tensors as .npy files for tracediff. Copy this file into your backend; it needs only std.
//!
//! ```ignore
//! let dump = dump::Dump::from_env_or("outputs/my-model")?;
//! // After each node, for each output, under the output's name in the ONNX graph:
//! dump.write("layer1.0/conv1", &[1, 64, 56, 56], &values)?;
//! ```

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::PathBuf;

/// An element type that .npy has. For `half::f16`, implement it with `"<f2"`.
pub trait Element: Copy {
    /// numpy's name for the type.
    const DESCR: &'static str;
    fn write_le(self, out: &mut impl Write) -> io::Result<()>;
}

macro_rules! elements {
    ($($type:ty => $descr:literal),*) => {$(
        impl Element for $type {
            const DESCR: &'static str = $descr;
            fn write_le(self, out: &mut impl Write) -> io::Result<()> {
                out.write_all(&self.to_le_bytes())
            }
        }
    )*};
}

elements!(
    f32 => "<f4", f64 => "<f8",
    i8 => "|i1", i16 => "<i2", i32 => "<i4", i64 => "<i8",
    u8 => "|u1", u16 => "<u2", u32 => "<u4", u64 => "<u8"
);

impl Element for bool {
    const DESCR: &'static str = "|b1";
    fn write_le(self, out: &mut impl Write) -> io::Result<()> {
        out.write_all(&[u8::from(self)])
    }
}

/// A dump folder. Several threads may write different tensors at once.
pub struct Dump {
    folder: PathBuf,
}

impl Dump {
    /// The folder that `tracediff compare --exec` names, or else `default`.
    pub fn from_env_or(default: impl Into<PathBuf>) -> io::Result<Self> {
        let folder =
            std::env::var_os("TRACEDIFF_DUMP").map_or_else(|| default.into(), PathBuf::from);
        fs::create_dir_all(&folder)?;
        Ok(Self { folder })
    }

    /// Writes one tensor, whose `data` is in row-major order. A scalar has an empty `shape`.
    pub fn write<T: Element>(&self, name: &str, shape: &[usize], data: &[T]) -> io::Result<()> {
        if shape.iter().product::<usize>() != data.len() {
            let message = format!("{name}: {} elements for the shape {shape:?}", data.len());
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        // Not `with_extension`, which would cut `layer1.0/conv1` down to `layer1`.
        let path = self.folder.join(format!("{}.npy", percent_encode(name)));
        let mut out = BufWriter::with_capacity(1 << 16, File::create(path)?);
        out.write_all(&header(T::DESCR, shape))?;
        for value in data {
            value.write_le(&mut out)?;
        }
        out.flush()
    }
}

/// Reversible, so that no two tensors share a file: `a/b` becomes `a%2Fb`.
fn percent_encode(name: &str) -> String {
    name.bytes()
        .map(|byte| match byte {
            b'-' | b'.' | b'_' | b'~' => char::from(byte).to_string(),
            _ if byte.is_ascii_alphanumeric() => char::from(byte).to_string(),
            _ => format!("%{byte:02X}"),
        })
        .collect()
}

fn header(descr: &str, shape: &[usize]) -> Vec<u8> {
    let sizes: String = shape.iter().map(|size| format!("{size},")).collect();
    let mut text = format!("{{'descr': '{descr}', 'fortran_order': False, 'shape': ({sizes}), }}");
    let mut header = b"\x93NUMPY\x01\x00".to_vec();
    // The data starts at a multiple of 64 bytes, after the two-byte length and a newline.
    let unpadded = header.len() + 2 + text.len() + 1;
    text += &" ".repeat((64 - unpadded % 64) % 64);
    text.push('\n');
    header.extend((text.len() as u16).to_le_bytes());
    header.extend(text.bytes());
    header
}
