"""The manual's Tunix recipes on Tunix's own models and trainers, on a 2 × 2 mesh."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import qwix
from flax import nnx
from jax.sharding import AxisType
from tunix.models.gemma import model as gemma
from tunix.models.llama3 import model as llama3
from tunix.models.qwen3 import model as qwen3
from tunix.rl import algo_core, common
from tunix.rl.grpo.grpo_learner import GRPOConfig
from tunix.sft import hooks, peft_trainer, utils
from tunix.sft.dpo import dpo_trainer

from pallas_ops import LazyLogits
from tests.support.closeness import assert_close, within
from tests.support.tiers import sweep

pytestmark = pytest.mark.usefixtures("unoptimised", "mesh")
PAGE = Path(__file__).parents[2] / "docs/tunix.md"
VOCAB, STEPS, BATCH, LENGTH = 96, 5, 4, 8
SIZES = {"num_layers": 1, "embed_dim": 16, "hidden_dim": 32}
SIZES |= {"num_heads": 2, "num_kv_heads": 2, "head_dim": 8}
ROPE = {"vocab_size": VOCAB, "rope_theta": 10_000, "norm_eps": 1e-6}
GEMMA = {"num_embed": VOCAB, "final_logit_softcap": 3.0, "use_post_attn_norm": True}
GEMMA |= {"use_post_ffw_norm": True, "attention_types": [gemma.AttentionType.GLOBAL]}
MODELS = {
    "llama": (llama3.Llama3, llama3.ModelConfig(**SIZES, **ROPE)),
    "tied llama": (llama3.Llama3, llama3.ModelConfig(**SIZES, **ROPE, weight_tying=True)),
    "qwen": (qwen3.Qwen3, qwen3.ModelConfig(**SIZES, **ROPE, remat_config=qwen3.RematConfig.BLOCK)),
    "tied qwen": (qwen3.Qwen3, qwen3.ModelConfig(**SIZES, **ROPE, use_tied_embedding=True)),
    "tied gemma": (gemma.Gemma, gemma.ModelConfig(**SIZES, **GEMMA)),  # Gemma is always tied.
}


@pytest.fixture
def mesh():
    with jax.make_mesh((2, 2), ("fsdp", "tp"), (AxisType.Auto,) * 2) as mesh, jax.set_mesh(mesh):
        yield mesh


@pytest.fixture
def recipes(monkeypatch):
    """Runs the page's code when it is called. What that replaces is put back after the test."""

    def run(*models):
        for owner, name in [
            (common, "selective_log_softmax"),
            (algo_core, "compute_entropy_from_logits"),
            *((type(model), "__call__") for model in models),
        ]:
            monkeypatch.setattr(owner, name, getattr(owner, name))
        page, text = {}, PAGE.read_text("utf-8")
        exec("".join(re.findall(r"^```py\n(.*?)^```", text, re.MULTILINE | re.DOTALL)), page)
        for model in models:
            page["score_lazily"](model)
        return page

    return run


def build(spec, lora=False):
    cls, config = spec
    model = nnx.jit(lambda: cls(config, rngs=nnx.Rngs(0)))()
    if lora:
        provider = qwix.LoraProvider(module_path=".*lm_head|.*embedder", rank=2, alpha=4.0)
        inputs = model.get_model_input()
        model = nnx.jit(
            lambda model: qwix.apply_lora_to_model(model, provider, **inputs, rngs=nnx.Rngs(1))
        )(model)
        shapes = [x.shape for x in jax.tree.leaves(nnx.state(model, nnx.LoRAParam))]
        assert (2, VOCAB) in shapes
    # Tunix starts with logits so small that any head would give the same loss.
    rng, params = np.random.default_rng(0), nnx.state(model, nnx.Param)

    def redrawn(x):
        return jax.device_put(rng.normal(0, 0.5, x.shape).astype(x.dtype), x.sharding)

    nnx.update(model, jax.tree.map(redrawn, params))
    return model


def tokens_and_masks(seed):
    rng = np.random.default_rng(seed)
    tokens = rng.integers(2, VOCAB, (BATCH, LENGTH), np.int32)
    return tokens, np.arange(LENGTH) < rng.integers(3, LENGTH + 1, (BATCH, 1))


def train(trainer, batches):
    """Each step's loss, and the weights after them."""
    losses = []

    class Recorder(hooks.TrainingHooks):
        def on_train_step_end(self, trainer, step, loss, *_):
            losses.append(float(loss))

    Recorder.__abstractmethods__ = frozenset()
    trainer.with_training_hooks(Recorder())
    trainer.train(batches)
    assert len(losses) == STEPS
    return np.array(losses), nnx.state(trainer.model, nnx.Param)


def sft_inputs(batch):
    present = batch.input_tokens != 0
    return {
        "input_tokens": batch.input_tokens,
        "input_mask": batch.input_mask,
        "positions": utils.build_positions_from_mask(present),
        "attention_mask": utils.make_causal_attn_mask(present),
    }


@sweep(
    spec=MODELS,
    lora=[False, True],
    slow=[{"spec": "llama", "lora": True}, {"spec": "tied gemma", "lora": False}],
)
def test_sft(spec, lora, recipes):
    batches = [peft_trainer.TrainingInput(*tokens_and_masks(seed)) for seed in range(STEPS)]

    def trainer():
        config = peft_trainer.TrainingConfig(eval_every_n_steps=100, max_steps=STEPS)
        trainer = peft_trainer.PeftTrainer(build(spec, lora), optax.sgd(0.1), config)
        return trainer.with_gen_model_input_fn(sft_inputs)

    want = train(trainer(), batches)
    got = train(trainer().with_loss_fn(recipes()["sft_loss"]), batches)
    assert_close(got[0], want[0], within(0, 1e-5))
    assert_close(got[1], want[1])


@pytest.mark.full
def test_dpo(recipes):
    def batch(seed):
        parts = [x for part in range(3) for x in tokens_and_masks(3 * seed + part)]
        return dpo_trainer.TrainingInput(parts[0], np.ones_like(parts[1]), *parts[2:])

    def run(prepare):
        models = build(MODELS["llama"], lora=True), build(MODELS["llama"])
        prepare(*models)
        config = dpo_trainer.DPOTrainingConfig(eval_every_n_steps=100, max_steps=STEPS)
        trainer = dpo_trainer.DPOTrainer(*models, optax.sgd(0.1), config)
        return train(trainer, [*map(batch, range(STEPS))])

    want = run(lambda *_: None)
    jax.clear_caches()  # Tunix has jitted what the recipe replaces.
    assert_close(run(recipes), want, 2e-5)


@pytest.mark.slow
def test_grpo(recipes):
    model = build(MODELS["tied qwen"])
    (prompts, _), (answers, mask) = tokens_and_masks(0), tokens_and_masks(1)
    stored = np.full(answers.shape, -5, np.float32)
    advantages = np.linspace(-1, 1, BATCH, dtype=np.float32)
    example = common.TrainExample(prompts, prompts > 0, answers, mask, advantages, stored, stored)
    config = GRPOConfig()
    config.temperature = 0.7

    def step():
        def loss(model):
            return algo_core.grpo_loss_fn(model, example, config, pad_id=0, eos_id=1)

        return nnx.jit(nnx.value_and_grad(loss, has_aux=True))(model)

    want = step()
    jax.clear_caches()
    recipes(model)
    assert_close(step(), want, 2e-5)

    def logits(cache):
        inputs = model.get_model_input() | {"cache": cache}
        return jax.eval_shape(lambda: nnx.clone(model)(**inputs)[0])

    assert isinstance(logits(None), LazyLogits)
    assert isinstance(logits(model.init_cache(2, 1, jnp.float32)), jax.ShapeDtypeStruct)
