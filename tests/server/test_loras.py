"""Several named adapters on one base."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import DiffusionGemmaForBlockDiffusion

import sfumato
from sfumato.llm import load_with
from sfumato.loading.loader import Loader

PROMPT = "The same long prompt, which would be a hit in the cache. " * 4


@pytest.fixture(scope="module")
def folders(tiny, tmp_path_factory):
    found = {name: tmp_path_factory.mktemp(name) for name in "ab"}
    for seed, (name, targets) in enumerate(
        [("a", r".*decoder.*\.[qk]_proj"), ("b", r".*layers.*\.(o_proj|router\.proj)")]
    ):
        torch.manual_seed(seed)
        config = LoraConfig(r=4, lora_alpha=8, target_modules=f"(?!.*vision){targets}", init_lora_weights=False)
        get_peft_model(DiffusionGemmaForBlockDiffusion.from_pretrained(tiny), config).save_pretrained(found[name])
    return found


@pytest.mark.parametrize("mode", ["diffusion", "causal"])
def test_each_answers_as_if_it_were_alone(serve, tiny, folders, mode):
    options = {"max_tokens": 12, "seed": 1, "temperature": 0}
    own = {"mode": mode} | ({"steps": 3} if mode == "diffusion" else {})
    alone = {
        name: sfumato.load(tiny, "cpu", adapter=folders.get(name)).generate(PROMPT, **options, **own).text
        for name in ("base", *folders)
    }
    assert len(set(alone.values())) == (3 if mode == "diffusion" else 2)  # the first changes only the decoder
    server = serve(llm=load_with(Loader(tiny, "cpu", loras=folders, slots=4)), name="base")

    def ask(name):
        messages = [{"role": "user", "content": PROMPT}]
        answer = server.post("/v1/chat/completions", model=name, messages=messages, sfumato=own, **options).json()
        assert (answer["model"], answer["choices"][0]["message"]["content"]) == (name, alone[name])
        return answer["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [ask(name) for name in alone] == [0, 0, 0]
    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(ask, [*alone] * 2))
    assert [card["id"] for card in server.http.get("/v1/models").json()["data"]] == list(alone)
    assert [card["name"] for card in server.http.get("/api/tags").json()["models"]] == [f"{n}:latest" for n in alone]
    assert server.post("/api/generate", model="a:latest").json()["model"] == "a"
    assert server.post("/api/generate", model="c").json() == {"error": "there is no model 'c' here, only base, a, b"}
