"""`busload up --adapter`, from the command line to an answer over HTTP."""

import httpx
import pytest
import transformers

from tests.support.adapters import peft_tokens, put_in_hub_cache, save_adapter
from tests.support.generation import GROUPED, save_tiny_model
from tests.support.waiting import free_port


@pytest.mark.slow
def test_up_serves_a_folder_and_a_hub_id_as_peft_does(stack, tmp_path):
    base = save_tiny_model(tmp_path / "base", "llama", **GROUPED)
    support, legal = (save_adapter(tmp_path / f"lora-{seed}", base, seed, r=4) for seed in (1, 2))
    put_in_hub_cache(tmp_path / "hub", "acme/legal", legal)
    port = free_port()
    up = stack.start(
        *("up", "--generate", base, "--adapter", f"support={support}", "--adapter", "legal=acme/legal"),
        env={"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"},
        port=port,
        flower_port=free_port(),
        data_dir=tmp_path / "data",
    )
    up.wait_for(lambda: "busload is ready" in up.log)

    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    texts = set()
    for name, folder in {base: None, "support": support, "legal": legal}.items():
        body = {"model": name, "prompt": "A bus", "max_tokens": 8, "temperature": 0}
        reply = httpx.post(f"http://127.0.0.1:{port}/v1/completions", json=body, timeout=60, trust_env=False)
        tokens = peft_tokens(base, folder, tokenizer.encode("A bus"), 8)
        texts.add(text := reply.json()["choices"][0]["text"])
        assert text == tokenizer.decode(tokens, skip_special_tokens=True)
    assert len(texts) == 3
    assert up.stop() == 0
