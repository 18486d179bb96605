"""The jobs of each stage, the most valuable first. To cover a new op, add its case to a table."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator

import jax.numpy as jnp

from benchmarks import cases, programs
from benchmarks.cases import Case
from benchmarks.gpu import attention, jobs
from benchmarks.gpu.jobs import Settings
from benchmarks.gpu.worker import Job

BF16 = "bfloat16"
LLAMA_3 = 128256  # Its vocabulary: a row is too long for shared memory.
GPT_2 = 50257  # Odd, so that most rows start unaligned.
OPTIONS = {"label_smoothing": 0.1, "z_loss": 1e-4, "softcap": 30.0}


class Sizes:
    """Makes cases at the sizes asked for. In a rehearsal they shrink, and many become the same."""

    def __init__(self, small: bool) -> None:
        self.small = small
        self.activations = (4, 1024) if small else (8192, 14336)
        self.past_2_to_the_32 = (4, 1024) if small else (2**18 + 1, 2**14 + 8)

    def loss(self, rows: int, vocab: int, dtype: str = BF16) -> Case:
        return cases.loss(*((4, 2304, BF16) if self.small else (rows, vocab, dtype)))

    def row_losses(self, rows: int, vocab: int, dtype: str = BF16, **options: float) -> Case:
        if self.small:
            return cases.row_losses(4, 64, BF16)
        return cases.row_losses(rows, vocab, dtype, **options)

    def head(self, tokens: int, width: int = 4096, vocab: int = LLAMA_3, masked: int = 0) -> Case:
        shape = (8, 16, 2304) if self.small else (tokens, width, vocab)
        case = cases.head(*shape, BF16, 2 if self.small else masked)
        return dataclasses.replace(case, major=True)

    def post_training(self) -> list[Case]:
        if self.small:
            return [cases.grpo(8, 16, 64, BF16, 2)]
        return [cases.grpo(8192, 4096, LLAMA_3, BF16, 3000), cases.log_probs(4096, LLAMA_3, BF16)]

    def attention(self, tokens: int, window: int | None = None) -> Case:
        if self.small:
            return attention.case(272, with_cudnn=False, shrink=8)
        return attention.case(tokens, with_cudnn=True, window=window)

    def distillation(self) -> list[Case]:
        if self.small:
            return [cases.distilled_head(4, 16, 64, BF16, 0.5)]
        return [
            cases.distillation(4096, GPT_2, BF16, 0.0),
            cases.distillation(4096, LLAMA_3, BF16, 0.5),
            *(cases.distilled_head(4096, 4096, LLAMA_3, BF16, beta) for beta in (0.0, 0.5)),
        ]

    def gate(self) -> Iterator[Case]:
        return cases.gate(self.activations, BF16)

    def elementwise(self) -> list[Case]:
        return [x for x in cases.elementwise(self.activations, BF16) if self._keeps(x, "div,")]

    def compaction(self) -> list[Case]:
        found = cases.compaction(5000 if self.small else 2**26)
        return [x for x in found if self._keeps(x, "masked_select")]

    def _keeps(self, case: Case, sample: str) -> bool:
        return not self.small or case.title.startswith(sample)


def checked(sizes: Sizes) -> list[Case]:
    return [
        sizes.loss(8192, LLAMA_3),
        sizes.head(8192, masked=3000),
        sizes.row_losses(40000, LLAMA_3),  # Past 2³² elements, as are the next two.
        sizes.row_losses(2**26 + 128, 64),
        cases.silu_gradient(sizes.past_2_to_the_32, BF16),
        sizes.row_losses(4096, GPT_2),
        sizes.row_losses(4096, GPT_2, "float32", **OPTIONS),
        sizes.row_losses(128, 262144, "float16"),
        sizes.row_losses(65536, 1000),
        sizes.head(16384, 576, 49152),
        *sizes.post_training(),
        *sizes.distillation(),
        *sizes.gate(),
        *sizes.compaction(),
        *sizes.elementwise(),
    ]


def timed(sizes: Sizes) -> list[Case]:
    return [
        sizes.loss(8192, LLAMA_3),
        sizes.head(4096),
        sizes.head(16384),
        sizes.head(1024),
        sizes.loss(8192, GPT_2),
        sizes.attention(4096),  # Not in `checked`: cuDNN's bits may differ between runs.
        sizes.attention(4096, window=1023),
        sizes.head(8192),
        sizes.head(2048),
        sizes.head(8192, masked=4096),
        sizes.head(16384, 576, 49152),  # SmolLM2-135M's.
        *sizes.post_training(),
        sizes.loss(8192, GPT_2, "float32"),
        sizes.loss(128, 151936),
        sizes.loss(65536, 1000),
        *sizes.distillation(),
        *sizes.gate(),
        *sizes.compaction(),
    ]


def tuned(sizes: Sizes) -> list[Case]:
    return [
        sizes.loss(8192, LLAMA_3),
        sizes.loss(8192, GPT_2),
        sizes.head(16384),
        *sizes.gate(),
        *sizes.compaction(),
    ]


# The tools of compute-sanitizer, each with the rows of the self-check that it is run on.
SANITIZED = [
    ("memcheck", ["long rows", "short rows"]),
    ("racecheck", ["long rows", "short rows"]),
    ("memcheck", ["compaction", "masks"]),
    ("racecheck", ["compaction"]),
    ("memcheck", ["distillation"]),
    ("racecheck", ["distillation"]),
    ("synccheck", ["long rows", "compaction"]),
]

# Other files of these folders import packages that a machine with a GPU may lack.
ALSO_ON_DEVICE = [
    "tests/examples/test_train_lm_kernels.py",
    "tests/graph/ops/test_cudnn_attention.py",
    "tests/graph/ops/test_division.py",
]


def _cases(table: Callable[[Sizes], list[Case]], settings: Settings) -> Iterable[Case]:
    return {case.title: case for case in table(Sizes(settings.small))}.values()


def test(settings: Settings) -> Iterator[Job]:
    check = functools.partial(jobs.self_check, settings, ["masks"] * settings.small)
    yield Job("self-check", "", "other", check, seconds=200)
    paths = ["tests/pallas_ops", *ALSO_ON_DEVICE]
    if settings.small:
        paths = ["tests/pallas_ops/masked/test_masked.py", "-k", "nonzero"]
    tests = functools.partial(jobs.kernel_tests, settings, ["--slow", "-m", "on_device", *paths])
    yield Job("kernel tests", "", "other", tests, seconds=400)


def check(settings: Settings) -> Iterator[Job]:
    for case in _cases(checked, settings):
        for name, function in case.ours.items():
            run = functools.partial(jobs.check_twice, settings, case, function)
            yield Job(case.title, name, "jax", run)


def time(settings: Settings) -> Iterator[Job]:
    for case in _cases(timed, settings):
        timer = functools.partial(jobs.time_jax, settings)
        for name, function in (case.ours | case.rivals).items():
            yield Job(case.title, name, "jax", functools.partial(timer, case, function))
        if case.memory_bound:
            kept = dataclasses.replace(case, donate=False)  # Or there would be nothing to do.
            copy = functools.partial(timer, kept, lambda x, *_: jnp.copy(x))
            yield Job(case.title, "device copy", "jax", copy)


def tune(settings: Settings) -> Iterator[Job]:
    """The defaults and each single change for every case, then combinations while time lasts."""

    def singles(sweep: cases.Sweep) -> list[programs.Variant]:
        shortened = {name: values[:1] for name, values in sweep.items()}
        return [{}, *programs.one_at_a_time(shortened if settings.small else sweep)]

    for variants in [singles] if settings.small else [singles, programs.combinations]:
        for case in _cases(tuned, settings):
            for name, function in reversed(case.ours.items()):
                for variant in variants(case.sweep):
                    run = functools.partial(jobs.time_jax, settings, case, function, variant)
                    yield Job(f"{case.title}, {name}", programs.label(variant), "jax", run)


def torch(settings: Settings) -> Iterator[Job]:
    for case in _cases(timed, settings):
        wanted = {
            "torch.compile": case.torch and case.major,
            "Liger": case.liger,
            "PyTorch": case.torch,
        }
        for name in filter(wanted.get, wanted):
            yield Job(
                case.title, name, "other", functools.partial(jobs.time_torch, settings, case, name)
            )


def sanitize(settings: Settings) -> Iterator[Job]:
    for tool, groups in [("memcheck", ["masks"])] if settings.small else SANITIZED:
        run = functools.partial(jobs.sanitize, settings, tool, groups)
        yield Job(", ".join(groups), tool, "other", run, seconds=200)


STAGES = {stage.__name__: stage for stage in (test, check, time, tune, torch, sanitize)}
