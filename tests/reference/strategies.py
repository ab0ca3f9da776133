"""Drawing the attributes of operators that slide a kernel."""

from hypothesis import strategies as st

flags = st.integers(0, 1)
one_of = st.sampled_from


def integers(count, low, high):
    return st.lists(st.integers(low, high), min_size=count, max_size=count)


@st.composite
def sliding(draw, ranks=(1, 2, 3), dilated=True, auto_pad=True):
    """Spatial sizes that the kernel fits, and the attributes."""
    rank = draw(one_of(ranks))
    kernel = draw(integers(rank, 1, 4))
    padding = draw(one_of(["NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]))
    padding = padding if auto_pad else "NOTSET"
    attributes = {"kernel_shape": kernel, "strides": draw(st.none() | integers(rank, 1, 4))}
    dilations = [1] * rank
    # onnxruntime does not combine dilations with SAME padding.
    if dilated and not padding.startswith("SAME"):
        attributes["dilations"] = dilations = draw(integers(rank, 1, 3))
    if padding != "NOTSET":
        attributes["auto_pad"] = padding
    elif draw(st.integers(0, 3)):
        attributes["pads"] = [draw(st.integers(0, size - 1)) for size in kernel * 2]
    spare = draw(integers(rank, 0, 6))
    sizes = [(k - 1) * d + 1 + s for k, d, s in zip(kernel, dilations, spare, strict=True)]
    return sizes, attributes
