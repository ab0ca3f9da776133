import json
import shlex
import shutil
import subprocess
from pathlib import Path
from urllib.parse import quote

import numpy as np
import pytest

import tracediff
from tests.models.folders import said

EXAMPLE = Path(__file__).parents[2] / "examples" / "rust-backend"

pytestmark = pytest.mark.skipif(not shutil.which("cargo"), reason="cargo is not installed")


@pytest.fixture(scope="module")
def workshop(tmp_path_factory):
    """A folder for cargo's output, with resnet's trace in it."""
    folder = tmp_path_factory.mktemp("rust")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        tracediff.record("resnet", path="resnet.h5").close()
    return folder


def cargo_run(workshop, *arguments):
    places = ["--manifest-path", str(EXAMPLE / "Cargo.toml"), "--target-dir", str(workshop)]
    return ["cargo", "run", "--quiet", "--offline", "--locked", *places, "--", *arguments]


def causes():
    report = json.loads(Path("r.json").read_text())
    assert report["counts"]["missing"] == report["counts"]["unchecked"] == 0
    return [tensor["node"] for tensor in report["tensors"] if tensor["verdict"] == "cause"]


@pytest.mark.parametrize(
    ("switches", "nodes"),
    [
        ("", []),
        ("--bug", ["layer2_0/conv1"]),
        ("--bug pads --bug epsilon --bug bias", ["layer2_0/conv1", "layer3_1/bn1", "fc"]),
    ],
)
def test_exactly_the_planted_nodes_are_blamed(workshop, switches, nodes):
    command = shlex.join(cargo_run(workshop, *switches.split()))
    arguments = ("-f", "continue", "--exec", command, "--json", "r.json")
    said("compare", workshop / "resnet.h5", *arguments, status=1 if nodes else 0)
    assert causes() == nodes


def test_it_runs_by_itself_on_the_default_folders(workshop):
    Path("traces").mkdir()
    shutil.copy(workshop / "resnet.h5", "traces")
    said("export")
    subprocess.run(cargo_run(workshop, "--bug", "epsilon"), check=True)
    said("compare", "--on-failure", "continue", "--json", "r.json", status=1)
    assert causes() == ["layer3_1/bn1"]


def test_the_dump_writer_stands_alone_and_keeps_any_name():
    names = ["/a.b/c:0", "a%2Fb", "..", "é ~_-*"]
    shutil.copy(EXAMPLE / "src" / "dump.rs", ".")
    Path("main.rs").write_text(
        f"""mod dump;
        fn main() -> std::io::Result<()> {{
            let dump = dump::Dump::from_env_or("out")?;
            dump.write("{names[0]}", &[2, 1], &[1.5f32, -2.0])?;
            dump.write("{names[1]}", &[], &[-7i64])?;
            dump.write("{names[2]}", &[2], &[true, false])?;
            dump.write::<u8>("{names[3]}", &[0, 3], &[])
        }}""",
        encoding="utf-8",
    )
    subprocess.run(["rustc", "--edition=2021", "main.rs"], check=True)
    subprocess.run([Path("main").absolute()], check=True)
    arrays = [np.load(f"out/{quote(name, safe='')}.npy") for name in names]
    assert [array.tolist() for array in arrays] == [[[1.5], [-2]], -7, [True, False], []]
    assert [array.dtype.name for array in arrays] == ["float32", "int64", "bool", "uint8"]
