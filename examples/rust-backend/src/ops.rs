//! The operators of a ResNet, on NCHW float32 tensors, and the bugs that can be planted in them.

use crate::onnx::{Node, Tensor};
use crate::Result;

#[derive(Clone, Copy, PartialEq)]
pub enum Bug {
    /// Conv puts all its padding after the data, and none before.
    Pads,
    /// BatchNormalization takes 1e-3 for epsilon, whatever the attribute says.
    Epsilon,
    /// Gemm leaves out the bias.
    Bias,
}

pub fn run(node: &Node, inputs: &[&Tensor], bug: Option<Bug>) -> Result<Tensor> {
    Ok(match (node.op.as_str(), inputs) {
        ("Conv", [x, weight, bias @ ..]) => conv(node, x, weight, bias.first().copied(), bug)?,
        ("BatchNormalization", [x, scale, bias, mean, variance]) => {
            batch_normalization(node, x, [scale, bias, mean, variance], bug)
        }
        ("Relu", [x]) => collect(&x.shape, x.data.iter().map(|v| v.max(0.0))),
        ("Add", [a, b]) if a.shape == b.shape => {
            collect(&a.shape, a.data.iter().zip(&b.data).map(|(a, b)| a + b))
        }
        ("MaxPool", [x]) => max_pool(node, x)?,
        ("GlobalAveragePool", [x]) => {
            let [batch, channels, height, width] = nchw(x)?;
            let planes = x.data.chunks(height * width);
            let means = planes.map(|plane| plane.iter().sum::<f32>() / plane.len() as f32);
            collect(&[batch, channels, 1, 1], means)
        }
        ("Flatten", [x]) => {
            let (rows, columns) = x.shape.split_at(node.sizes::<1>("axis", 1)[0]);
            let shape = [rows.iter().product(), columns.iter().product()];
            collect(&shape, x.data.iter().copied())
        }
        ("Gemm", [x, weight, bias]) if node.number("transB", 0.0) == 1.0 => {
            dense(x, weight, bias, bug)
        }
        _ => return Err(format!("this form of {} is not implemented", node.op).into()),
    })
}

fn conv(
    node: &Node,
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    bug: Option<Bug>,
) -> Result<Tensor> {
    let [batch, channels, height, width] = nchw(x)?;
    let [filters, filter_channels, kernel_height, kernel_width] = nchw(weight)?;
    if filter_channels != channels {
        return Err("grouped Conv is not implemented".into());
    }
    let mut window = Window::new(node, [height, width], [kernel_height, kernel_width]);
    if bug == Some(Bug::Pads) {
        window.before = [0, 0];
    }
    let pixels = window.pixels();
    let mut data = Vec::with_capacity(batch * filters * pixels);
    for image in x.data.chunks(channels * height * width) {
        let planes = image.chunks(height * width);
        let taps: Vec<_> = planes.flat_map(|plane| window.taps(plane, 0.0)).collect();
        for (index, filter) in weight.data.chunks(taps.len()).enumerate() {
            let mut sums = vec![bias.map_or(0.0, |bias| bias.data[index]); pixels];
            for (factor, tap) in filter.iter().zip(&taps) {
                for (sum, value) in sums.iter_mut().zip(tap) {
                    *sum += factor * value;
                }
            }
            data.extend(sums);
        }
    }
    let shape = vec![batch, filters, window.output[0], window.output[1]];
    Ok(Tensor { shape, data })
}

fn max_pool(node: &Node, x: &Tensor) -> Result<Tensor> {
    let [batch, channels, height, width] = nchw(x)?;
    let window = Window::new(node, [height, width], node.sizes("kernel_shape", 1));
    let maxima = x.data.chunks(height * width).flat_map(|plane| {
        let taps = window.taps(plane, f32::NEG_INFINITY);
        (0..window.pixels()).map(move |pixel| {
            let values = taps.iter().map(|tap| tap[pixel]);
            values.fold(f32::NEG_INFINITY, f32::max)
        })
    });
    let shape = [batch, channels, window.output[0], window.output[1]];
    Ok(collect(&shape, maxima))
}

fn batch_normalization(node: &Node, x: &Tensor, stats: [&Tensor; 4], bug: Option<Bug>) -> Tensor {
    let epsilon = match bug {
        Some(Bug::Epsilon) => 1e-3,
        _ => node.number("epsilon", 1e-5) as f32,
    };
    let planes = x.data.chunks(x.shape[2..].iter().product()).enumerate();
    let values = planes.flat_map(|(index, plane)| {
        let [scale, bias, mean, variance] = stats.map(|each| each.data[index % x.shape[1]]);
        let factor = scale / (variance + epsilon).sqrt();
        plane.iter().map(move |v| (v - mean) * factor + bias)
    });
    collect(&x.shape, values)
}

fn dense(x: &Tensor, weight: &Tensor, bias: &Tensor, bug: Option<Bug>) -> Tensor {
    let values = x.data.chunks(x.shape[1]).flat_map(|row| {
        let units = weight.data.chunks(row.len()).zip(&bias.data);
        units.map(move |(weights, bias)| {
            let sum: f32 = row.iter().zip(weights).map(|(a, b)| a * b).sum();
            sum + if bug == Some(Bug::Bias) { 0.0 } else { *bias }
        })
    });
    collect(&[x.shape[0], weight.shape[0]], values)
}

/// A kernel that slides over a padded plane. Each pair is the height's, then the width's.
struct Window {
    input: [usize; 2],
    output: [usize; 2],
    kernel: [usize; 2],
    strides: [usize; 2],
    before: [usize; 2],
}

impl Window {
    fn new(node: &Node, input: [usize; 2], kernel: [usize; 2]) -> Self {
        let pads: [usize; 4] = node.sizes("pads", 0);
        let strides: [usize; 2] = node.sizes("strides", 1);
        let steps = |i: usize| (input[i] + pads[i] + pads[i + 2] - kernel[i]) / strides[i] + 1;
        Self {
            input,
            output: [steps(0), steps(1)],
            kernel,
            strides,
            before: [pads[0], pads[1]],
        }
    }

    fn pixels(&self) -> usize {
        self.output[0] * self.output[1]
    }

    /// For each position in the kernel, the value under it at every output pixel.
    fn taps(&self, plane: &[f32], padding: f32) -> Vec<Vec<f32>> {
        let inside = |axis: usize, step: usize, offset: usize| {
            let index = (step * self.strides[axis] + offset).checked_sub(self.before[axis]);
            index.filter(|&index| index < self.input[axis])
        };
        let tap = |(dy, dx)| {
            let value = |(y, x)| Some(plane[inside(0, y, dy)? * self.input[1] + inside(1, x, dx)?]);
            let values = grid(self.output).map(|pixel| value(pixel).unwrap_or(padding));
            values.collect()
        };
        grid(self.kernel).map(tap).collect()
    }
}

fn grid([height, width]: [usize; 2]) -> impl Iterator<Item = (usize, usize)> {
    (0..height).flat_map(move |y| (0..width).map(move |x| (y, x)))
}

fn nchw(tensor: &Tensor) -> Result<[usize; 4]> {
    let shape = tensor.shape.as_slice().try_into();
    Ok(shape.map_err(|_| format!("{:?} is not an NCHW shape", tensor.shape))?)
}

fn collect(shape: &[usize], values: impl Iterator<Item = f32>) -> Tensor {
    Tensor {
        shape: shape.to_vec(),
        data: values.collect(),
    }
}
