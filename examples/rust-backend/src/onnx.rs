//! Reads as much of ONNX's protobuf messages as a float32 convolutional network needs.

use std::collections::HashMap;

use crate::Result;

const FLOAT: u64 = 1;

pub struct Tensor {
    pub shape: Vec<usize>,
    pub data: Vec<f32>,
}

#[derive(Default)]
pub struct Node {
    pub name: String,
    pub op: String,
    pub inputs: Vec<String>,
    pub outputs: Vec<String>,
    /// Numbers and lists of numbers.
    attributes: HashMap<String, Vec<f64>>,
}

impl Node {
    pub fn number(&self, attribute: &str, default: f64) -> f64 {
        self.numbers::<1>(attribute, default)[0]
    }

    pub fn sizes<const N: usize>(&self, attribute: &str, default: usize) -> [usize; N] {
        self.numbers(attribute, default as f64).map(|n| n as usize)
    }

    fn numbers<const N: usize>(&self, attribute: &str, default: f64) -> [f64; N] {
        let values = self.attributes.get(attribute);
        std::array::from_fn(|i| values.and_then(|v| v.get(i).copied()).unwrap_or(default))
    }
}

#[derive(Default)]
pub struct Graph {
    pub nodes: Vec<Node>,
    pub weights: HashMap<String, Tensor>,
    /// The inputs that are not weights, in the graph's order.
    pub inputs: Vec<String>,
}

pub fn read_model(bytes: &[u8]) -> Result<Graph> {
    let mut graph = Graph::default();
    let model = fields(bytes)?;
    let (_, body) = model.iter().find(|f| f.0 == 7).ok_or("no graph")?;
    for (number, value) in fields(body.bytes()?)? {
        match number {
            1 => graph.nodes.push(read_node(value.bytes()?)?),
            5 => {
                let (name, tensor) = read_tensor(value.bytes()?)?;
                graph.weights.insert(name, tensor);
            }
            11 => {
                let input = fields(value.bytes()?)?;
                let (_, name) = input.iter().find(|f| f.0 == 1).ok_or("unnamed input")?;
                graph.inputs.push(name.text()?);
            }
            _ => {}
        }
    }
    graph.inputs.retain(|n| !graph.weights.contains_key(n));
    Ok(graph)
}

pub fn read_tensor(bytes: &[u8]) -> Result<(String, Tensor)> {
    let (mut name, mut shape, mut data) = (String::new(), Vec::new(), Vec::new());
    let mut is_float = false;
    for (number, value) in fields(bytes)? {
        match number {
            1 => shape.extend(value.integers()?.into_iter().map(|size| size as usize)),
            2 => is_float = value.integers()? == [FLOAT],
            // float_data and raw_data have the same bytes.
            4 | 9 => data.extend(value.floats()?),
            8 => name = value.text()?,
            _ => {}
        }
    }
    if !is_float || data.len() != shape.iter().product() {
        return Err(format!("{name} is not a float32 tensor with its data inside the file").into());
    }
    Ok((name, Tensor { shape, data }))
}

fn read_node(bytes: &[u8]) -> Result<Node> {
    let mut node = Node::default();
    for (number, value) in fields(bytes)? {
        match number {
            1 => node.inputs.push(value.text()?),
            2 => node.outputs.push(value.text()?),
            3 => node.name = value.text()?,
            4 => node.op = value.text()?,
            5 => {
                let (name, values) = read_attribute(value.bytes()?)?;
                node.attributes.insert(name, values);
            }
            _ => {}
        }
    }
    Ok(node)
}

fn read_attribute(bytes: &[u8]) -> Result<(String, Vec<f64>)> {
    let (mut name, mut values) = (String::new(), Vec::new());
    for (number, value) in fields(bytes)? {
        match number {
            1 => name = value.text()?,
            2 | 7 => values.extend(value.floats()?.map(f64::from)),
            3 | 8 => values.extend(value.integers()?.into_iter().map(|n| n as i64 as f64)),
            _ => {}
        }
    }
    Ok((name, values))
}

/// A protobuf field's value.
enum Value<'a> {
    Varint(u64),
    Bytes(&'a [u8]),
}

impl<'a> Value<'a> {
    fn bytes(&self) -> Result<&'a [u8]> {
        match self {
            Value::Bytes(bytes) => Ok(bytes),
            Value::Varint(_) => Err("a number where bytes belong".into()),
        }
    }

    fn text(&self) -> Result<String> {
        Ok(std::str::from_utf8(self.bytes()?)?.to_owned())
    }

    fn floats(&self) -> Result<impl Iterator<Item = f32> + 'a> {
        let chunks = self.bytes()?.chunks_exact(4);
        Ok(chunks.map(|b| f32::from_le_bytes([b[0], b[1], b[2], b[3]])))
    }

    /// One integer, or a packed list of them.
    fn integers(&self) -> Result<Vec<u64>> {
        let mut rest = match *self {
            Value::Varint(number) => return Ok(vec![number]),
            Value::Bytes(bytes) => bytes,
        };
        let mut numbers = Vec::new();
        while !rest.is_empty() {
            numbers.push(varint(&mut rest)?);
        }
        Ok(numbers)
    }
}

/// A message's fields, each with its number in onnx.proto.
fn fields(mut rest: &[u8]) -> Result<Vec<(u64, Value<'_>)>> {
    let mut fields = Vec::new();
    while !rest.is_empty() {
        let key = varint(&mut rest)?;
        let value = match key & 7 {
            0 => Value::Varint(varint(&mut rest)?),
            1 => Value::Bytes(take(&mut rest, 8)?),
            2 => {
                let length = varint(&mut rest)? as usize;
                Value::Bytes(take(&mut rest, length)?)
            }
            5 => Value::Bytes(take(&mut rest, 4)?),
            _ => return Err("not a protobuf message".into()),
        };
        fields.push((key >> 3, value));
    }
    Ok(fields)
}

fn varint(rest: &mut &[u8]) -> Result<u64> {
    let mut number = 0;
    for shift in (0..64).step_by(7) {
        let byte = take(rest, 1)?[0];
        number |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Ok(number);
        }
    }
    Err("not a protobuf message".into())
}

fn take<'a>(rest: &mut &'a [u8], count: usize) -> Result<&'a [u8]> {
    let taken = rest.get(..count).ok_or("the file is cut off")?;
    *rest = &rest[count..];
    Ok(taken)
}
