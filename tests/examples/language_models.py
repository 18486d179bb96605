"""A tiny chat model and its data, for the tests of the language-model example."""

import functools
import json

import lm.data
import lm.files
from lm import llama
from lm.data import IGNORE

from graph import Graph
from tests.graph.helpers import normal

TINY = llama.Config(
    hidden_size=8,
    intermediate_size=16,
    num_hidden_layers=1,
    num_attention_heads=2,
    num_key_value_heads=1,
    head_dim=4,
)
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<|endoftext|>{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


def chat(*contents):
    """A record in which the user and the assistant take turns."""
    roles = ["user", "assistant"] * len(contents)
    return {"messages": [{"role": roles[i], "content": x} for i, x in enumerate(contents)]}


RECORDS = [
    {"prompt": "Hi", "answer": " there"},
    {"prompt": "é\u2028?", "answer": ""},
    chat("2+2?", "4"),
    chat("A colour, please.", "Red.", "Another?", "Green, or else blue."),
]


def tiny_model(template=TEMPLATE):
    pretrained = lm.files.untrained(TINY)
    pretrained.tokenizer.chat_template = template
    return pretrained


@functools.cache
def tiny_weights(config):
    weights = enumerate(llama.loss_graph(config).weights().items())
    return {name: normal(*weight.shape, seed=seed) / 2 for seed, (name, weight) in weights}


def save_tiny_model(folder):
    tiny_model().save(folder, tiny_weights(TINY))


def write_records(path, records):
    path.write_text("\n".join(json.dumps(x, ensure_ascii=False) for x in records), "utf-8")
    return path


def logits(config, weights, tokens):
    """Of every position, from the whole model with no cache."""
    g = Graph()
    hidden, head = llama.decoder(config, g.input("int32", ("batch", "length")))
    g.output(hidden @ head.T)
    return g.compile().apply(weights, {}, tokens)[0]


def encode(records, pretrained=None, limit=999):
    pretrained, lines = pretrained or tiny_model(), dict(enumerate(records, 1))
    return lm.data.encode_records("data", lines, pretrained.tokenizer, pretrained.ends, limit)


def shown(records, pretrained=None, limit=999):
    """Each sequence as text, with the tokens that are labels in brackets and the end as `$`."""
    pretrained = pretrained or tiny_model()
    decode, texts = pretrained.tokenizer.decode, []
    for tokens, labels in encode(records, pretrained, limit):
        assert all(y in (IGNORE, x) for x, y in zip(tokens[1:], labels[:-1], strict=True))
        pairs = zip([*tokens, labels[-1]], [IGNORE, *labels], strict=True)
        text = "".join(decode([x]) if y == IGNORE else f"[{decode([x])}]" for x, y in pairs)
        texts.append(text.replace("][", "").replace("<|endoftext|>", "$"))
    return texts
