"""Put the real models that the benchmarks use into a folder: python -m benchmarks.real_models DIR

Needs huggingface_hub, torch, transformers and onnxscript.
"""

import shutil
import sys
from pathlib import Path

import torch
import transformers
from huggingface_hub import hf_hub_download

PUBLISHED = {
    "minilm": ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "minilm_int8": ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"),
    "piper": ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
    "kokoro": ("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"),
}


class FirstOutput(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, **settings: bool) -> None:
        super().__init__()
        self.model, self.settings = model, settings

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x, **self.settings)[0]


def download(folder: Path, repository: str, file: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copy(hf_hub_download(repository, file), folder / "model.onnx")
    if "piper" not in repository:  # It has none.
        shutil.copy(hf_hub_download(repository, "config.json"), folder)


def export(
    folder: Path, model: torch.nn.Module, name: str, example: torch.Tensor, **settings: bool
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    model.config.to_json_file(folder / "config.json")
    torch.onnx.export(
        FirstOutput(model, **settings).eval(),
        (example,),
        folder / "model.onnx",
        input_names=[name],
        dynamo=True,
        external_data=False,
    )


def main(root: Path) -> None:
    for name, (repository, file) in PUBLISHED.items():
        download(root / name, repository, file)
    classifier = transformers.AutoModelForImageClassification.from_pretrained
    image = torch.zeros(1, 3, 224, 224)
    export(root / "resnet50", classifier("microsoft/resnet-50"), "pixel_values", image)
    export(root / "vit", classifier("google/vit-base-patch16-224"), "pixel_values", image)
    gpt2 = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    export(root / "gpt2", gpt2, "input_ids", torch.zeros(1, 64, dtype=torch.long), use_cache=False)
    encoder = transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    export(root / "whisper", encoder, "input_features", torch.zeros(1, 80, 3000))
    dinov2 = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
    export(root / "dinov2", dinov2, "pixel_values", image)
    wav2vec2 = transformers.AutoModelForCTC.from_pretrained("facebook/wav2vec2-base-960h")
    export(root / "wav2vec2", wav2vec2, "input_values", torch.zeros(1, 16000))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
