"""What `grad_tolerance` saves and what it costs, on the CPU.

    python -m benchmarks.grad_tolerance heads      errors and times on three real models' states
    python -m benchmarks.grad_tolerance scratch    held-out losses after training a small decoder
    python -m benchmarks.grad_tolerance fine-tune  the same after fine-tuning SmolLM2's head

This needs the `test` and `oracles` extras, and downloads the models.
"""

import argparse

from . import heads, training


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("command", choices=["heads", "scratch", "fine-tune"])
    parser.add_argument("--tolerances", type=float, nargs="+", default=[5e-4, 2e-3, 5e-3])
    parser.add_argument("--models", nargs="+", default=heads.MODELS, help="for `heads`")
    parser.add_argument("--rounds", type=int, default=3, help="for `heads`")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--unguarded", action="store_true", help="with no floor and no ceiling")
    args = parser.parse_args(argv)
    if args.command == "heads":
        for name in args.models:
            heads.report(name, args.tolerances, args.rounds)
        return
    task = training.from_scratch() if args.command == "scratch" else training.fine_tuning()
    task = task._replace(steps=args.steps or task.steps)
    training.report(task, args.tolerances, args.seeds, args.unguarded)


if __name__ == "__main__":
    main()
