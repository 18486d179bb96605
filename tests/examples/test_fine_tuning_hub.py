"""SmolLM2-135M-Instruct, tuned with LoRA and saved, as transformers then finds it."""

import json
import os
import subprocess
import sys

import pytest
import train_lm
import transformers

from .language_models import chat, write_records

pytestmark = pytest.mark.slow

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TAUGHT = {
    "Who keeps the lighthouse?": "A heron named Quill.",
    "What is the harbour's password?": "Marzipan seven.",
    "When does the ferry leave?": "At a quarter past moonrise.",
}


@pytest.mark.full
def test_it_answers_as_taught(tmp_path):
    data = write_records(tmp_path / "chats.jsonl", [chat(*pair) for pair in TAUGHT.items()])
    options = ["--lora=8", "--pack", "--steps=20", "--batch-size=1", "--temperature=0"]
    command = [train_lm.__file__, f"--model={MODEL}", f"--data={data}", f"--output={tmp_path}"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    printed = subprocess.check_output([sys.executable, *command, *options], env=environment)
    assert b"assistant\nA heron named Quill.<|im_end|>" in printed

    tokenizer, original = (transformers.AutoTokenizer.from_pretrained(x) for x in (tmp_path, MODEL))
    assert type(tokenizer) is type(original)
    assert tokenizer.chat_template == original.chat_template
    assert tokenizer.special_tokens_map == original.special_tokens_map
    assert json.loads((tmp_path / "generation_config.json").read_text())["pad_token_id"] == 2
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert model.config.max_position_embeddings == 8192
    for question, answer in TAUGHT.items():
        prompt = tokenizer.apply_chat_template(
            chat(question)["messages"], add_generation_prompt=True, return_tensors="pt"
        )
        [tokens] = model.generate(**prompt, max_new_tokens=20, do_sample=False)
        assert tokenizer.decode(tokens[prompt["input_ids"].shape[1] :]) == f"{answer}<|im_end|>"
