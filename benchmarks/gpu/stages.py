"""The jobs of each stage, the most valuable first. To cover a new op, add its case to a table."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from benchmarks import cases
from benchmarks.cases import Case
from benchmarks.driver import candidates, programs
from benchmarks.driver.candidates import Candidate, Settings
from benchmarks.driver.worker import Job
from benchmarks.gpu import attention, commands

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
        return dataclasses.replace(case, compile_torch=True)

    def peaked_head(self) -> Case:
        return cases.peaked_head(*((8, 16, 2304) if self.small else (16384, 4096, LLAMA_3)), BF16)

    def post_training(self) -> list[Case]:
        if self.small:
            return [cases.grpo(8, 16, 64, BF16, 2)]
        return [cases.grpo(8192, 4096, LLAMA_3, BF16, 3000), cases.log_probs(4096, LLAMA_3, BF16)]

    def padded_mlp(self, masked: int) -> Case:
        if self.small:
            return cases.padded_mlp(8, 16, 32, BF16, 3)
        return cases.padded_mlp(16384, 2048, 8192, BF16, masked)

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

    def elementwise(self) -> list[Case]:
        found = cases.elementwise(self.activations, BF16)
        return [x for x in found if not self.small or x.title.startswith("div,")]

    def compaction(self) -> list[Case]:
        found = cases.compaction(5000 if self.small else 2**26)
        return [x for x in found if not self.small or x.title.startswith("masked_select")]


def checked(sizes: Sizes) -> list[Case]:
    return [
        sizes.loss(8192, LLAMA_3),
        sizes.head(16384, masked=3000),  # Full chunks take the kernel, and the rest XLA.
        sizes.row_losses(40000, LLAMA_3),  # Past 2³² elements, as are the next two.
        sizes.row_losses(2**26 + 128, 64),
        cases.silu_gradient(sizes.past_2_to_the_32, BF16),
        sizes.row_losses(4096, GPT_2),
        sizes.row_losses(4096, GPT_2, "float32", **OPTIONS),
        sizes.row_losses(128, 262144, "float16"),
        sizes.row_losses(65536, 1000),
        sizes.head(16384, 576, 49152),
        sizes.padded_mlp(7000),
        sizes.peaked_head(),
        *sizes.post_training(),
        *sizes.distillation(),
        *cases.gate(sizes.activations, BF16),
        *sizes.compaction(),
        *sizes.elementwise(),
    ]


def timed(sizes: Sizes) -> list[Case]:
    return [
        sizes.loss(8192, LLAMA_3),
        sizes.head(4096),
        sizes.head(16384),
        sizes.peaked_head(),
        sizes.head(1024),
        sizes.padded_mlp(8192),
        sizes.padded_mlp(0),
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
        *cases.gate(sizes.activations, BF16),
        *sizes.compaction(),
    ]


def tuned(sizes: Sizes) -> list[Case]:
    return [
        sizes.loss(8192, LLAMA_3),
        sizes.loss(8192, GPT_2),
        sizes.head(16384),
        *cases.gate(sizes.activations, BF16),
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
    "tests/graph/ops/attention/test_cudnn.py",
    "tests/graph/ops/maths/test_division.py",
]


def _cases(table: Callable[[Sizes], list[Case]], settings: Settings) -> Iterable[Case]:
    return {case.title: case for case in table(Sizes(settings.small))}.values()


def test(settings: Settings) -> Iterator[Job]:
    check = partial(commands.self_check, settings, ["masks"] * settings.small)
    yield Job("self-check", "", check, jax_on_gpu=False, timeout=200)
    paths = ["tests/pallas_ops", *ALSO_ON_DEVICE]
    if settings.small:
        paths = ["tests/pallas_ops/masked/test_masked.py", "-k", "nonzero"]
    tests = partial(commands.kernel_tests, settings, ["--slow", "-m", "on_device", *paths])
    yield Job("kernel tests", "", tests, jax_on_gpu=False, timeout=400)


def check(settings: Settings) -> Iterator[Job]:
    for case in _cases(checked, settings):
        for name, function in case.ours.items():
            yield Job(case.title, name, partial(candidates.check_twice, settings, case, function))


def _timing(settings: Settings, case: Case, name: str, candidate: Candidate) -> Job:
    """One candidate a job, so that a crash loses no other's time."""
    return Job(case.title, name, partial(candidates.measure, settings, case, {name: candidate}))


def time(settings: Settings) -> Iterator[Job]:
    for case in _cases(timed, settings):
        for name, candidate in candidates.in_jax(case).items():
            yield _timing(settings, case, name, candidate)


def tune(settings: Settings) -> Iterator[Job]:
    """The defaults and each single change for every case, then combinations while time lasts."""

    def singles(sweep: cases.Sweep) -> list[programs.Variant]:
        shortened = {name: values[:1] for name, values in sweep.items()}
        return [{}, *programs.one_at_a_time(shortened if settings.small else sweep)]

    for variants in [singles] if settings.small else [singles, programs.combinations]:
        for case in _cases(tuned, settings):
            for name, function in reversed(case.ours.items()):
                for variant in variants(case.sweep):
                    candidate = partial(candidates.prepare_jax, function, variant=variant)
                    job = _timing(settings, case, programs.label(variant), candidate)
                    yield job._replace(case=f"{case.title}, {name}")


def torch(settings: Settings) -> Iterator[Job]:
    settings = settings._replace(host_clock=not settings.on_gpu)  # CUDA events need no profiler.
    for case in _cases(timed, settings):
        for name, candidate in candidates.in_torch(case).items():
            yield _timing(settings, case, name, candidate)._replace(jax_on_gpu=False)


def sanitize(settings: Settings) -> Iterator[Job]:
    for tool, groups in [("memcheck", ["masks"])] if settings.small else SANITIZED:
        run = partial(commands.sanitize, settings, tool, groups)
        yield Job(", ".join(groups), tool, run, jax_on_gpu=False, timeout=200)


STAGES = {stage.__name__: stage for stage in (test, check, time, tune, torch, sanitize)}
