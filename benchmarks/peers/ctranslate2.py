"""CTranslate2, a C++ inference library. It is timed inside its own process, with no server in front."""

import json
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks.peers.venvs import HOME, install
from benchmarks.prompts import AT_A_TIME, Prompt, Timed
from benchmarks.texts import GENERATOR, tokenizer
from busload.errors import BusloadError


@dataclass(frozen=True)
class Setting:
    replicas: int
    threads: int
    batch_size: int

    def __str__(self) -> str:
        return f"{self.replicas} × {self.threads} threads, batch {self.batch_size}"


def candidates(cores: int) -> list[Setting]:
    each = max(1, AT_A_TIME // cores)
    settings = [Setting(1, cores, AT_A_TIME), Setting(1, cores, 4), Setting(cores, 1, each)]
    return list(dict.fromkeys([*settings, Setting(cores, 1, max(1, each // 2))]))


class CTranslate2:
    """On a CPU its floating-point type is float32 only."""

    def __init__(self) -> None:
        server = Path(__file__).with_name("ctranslate2_server.py")
        # -P: or this file, which lies beside the server, would be imported in the library's place.
        command = [install("ctranslate2") / "python", "-P", server, _converted()]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def generate(self, setting: Setting, prompts: Sequence[Prompt]) -> Timed:
        assert self._process.stdin and self._process.stdout
        spell = tokenizer(GENERATOR).id_to_token
        request = {
            "prompts": [[spell(token) for token in prompt.tokens] for prompt in prompts],
            "lengths": [prompt.answer_tokens for prompt in prompts],
        }
        print(json.dumps(request | asdict(setting)), file=self._process.stdin, flush=True)
        if not (reply := self._process.stdout.readline()):
            raise BusloadError("CTranslate2 exited; its error is above")
        return Timed(**json.loads(reply))

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()


def _converted() -> Path:
    folder = HOME / "models" / f"{GENERATOR.replace('/', '--')}-ctranslate2"
    if not (folder / "vocabulary.json").exists():
        print(f"Converting {GENERATOR} for CTranslate2", file=sys.stderr)
        weights = snapshot_download(GENERATOR, allow_patterns=["*.json", "*.txt", "model.safetensors"])
        convert = [install("ctranslate2") / "ct2-transformers-converter", "--model", weights, "--force"]
        subprocess.run([*convert, "--output_dir", folder, "--quantization", "float32"], check=True)
    return folder
