"""The `multigrad` command. It never imports Keras itself, so `KERAS_BACKEND` does not matter.

`compare` runs a script once per backend, in one working directory, and shows a run's output only if the run
fails. It exits with 1 if a value differs, is missing on one side, has another shape or holds a NaN. It exits
with 2 if a run crashes or times out, nothing is recorded, or there are fewer than two backends. `--json`
prints `agree`, `backends`, `first_divergence`, `errors` and `values`.
"""

import argparse
import dataclasses
import json
import math
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from multigrad.compare import differences, processes
from multigrad.startup import install_command

_DESCRIBE = """
import importlib.metadata, keras
from multigrad.engine.plugin import plugin
name = keras.config.backend()
version = getattr(importlib.import_module(name), "__version__", "") or importlib.metadata.version(name)
print(f"\\n>>>{version:<16}{', '.join(plugin().replicas.devices()):<16}{type(plugin()).__module__}")
"""
_PORTABLY = "from multigrad.testing.unedited import main; main()"
_DRAWS = (
    "Keras's own initializers, dropout and shuffling differ between backends: pass --portable, or call "
    "multigrad.portable in the script."
)
_ROUNDING = (
    "Training can amplify rounding: if that is the cause, --float64 shrinks the difference. A script also "
    "differs if it calls np.random.default_rng() with no seed, or reads a file that its last run left."
)
_GPU = (
    "A GPU rounds float32 products unless you set JAX_DEFAULT_MATMUL_PRECISION=highest and "
    "NVIDIA_TF32_OVERRIDE=0."
)


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    cut = arguments.index("--") if "--" in arguments else len(arguments)
    options = _parser().parse_args(arguments[:cut])
    # A run has a session of its own, which no signal to ours reaches. An exception ends it.
    for name in {"SIGTERM", "SIGHUP"} & set(signal.Signals.__members__):
        signal.signal(signal.Signals[name], lambda number, _: sys.exit(128 + number))
    return _backends() if options.command == "backends" else _compare(options, arguments[cut + 1 :])


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("multigrad")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("backends", help="list the plugins, engines and devices")
    compare = commands.add_parser(
        "compare",
        help="run a script on each backend and compare what it records",
        usage="%(prog)s [options] SCRIPT [-- ARGS]",
    )
    compare.add_argument("script", type=Path, metavar="SCRIPT")
    compare.add_argument("--backends", help="comma-separated (default: all installed)")
    compare.add_argument(
        "--portable",
        action="store_true",
        help="call multigrad.portable first, and compare each fit if the script records nothing",
    )
    compare.add_argument("--seed", type=_seed, help="for --portable (default: 0)")
    compare.add_argument(
        "--float64", action="store_true", help="with --portable, call multigrad.use_float64 too"
    )
    compare.add_argument("--atol", type=_non_negative, default=1e-5, help="default: %(default)s")
    compare.add_argument("--rtol", type=_non_negative, default=0.0, help="default: %(default)s")
    compare.add_argument("--timeout", type=_non_negative, metavar="SECONDS", help="for each run")
    compare.add_argument("--json", action="store_true", help="print JSON in place of the table")
    return parser


def _non_negative(text: str) -> float:
    if not 0 <= (value := float(text)) < math.inf:
        raise argparse.ArgumentTypeError(f"must be a finite number from 0, not {text}")
    return value


def _seed(text: str) -> int:
    if not (text.isdecimal() and int(text) < 2**31):
        raise argparse.ArgumentTypeError(f"must be an integer from 0 to 2**31 - 1, not {text}")
    return int(text)


def _backends() -> int:
    print(f"{'backend':<12}{'version':<16}{'devices':<16}plugin")
    for name, is_installed in processes.plugins().items():
        line = f"not installed: {install_command(name)}"
        if is_installed:
            outcome = processes.run(name, ["-c", _DESCRIBE], timeout=None)
            if outcome.problem:
                line = f"fails to start: {outcome.output.strip().rpartition(chr(10))[2]}"
            else:
                line = outcome.output.partition("\n>>>")[2].splitlines()[0]
        print(f"{name:<12}{line}")
    return 0


def _compare(options: argparse.Namespace, script_arguments: Sequence[str]) -> int:
    available = processes.plugins()
    backends = [name for name, is_installed in available.items() if is_installed]
    if options.backends is not None:
        backends = list(dict.fromkeys(options.backends.replace(",", " ").split()))
    errors = _usage_errors(options.script, backends, available)
    runs, rows, command = {}, [], [str(options.script), *script_arguments]
    if options.portable:
        command = ["-c", _PORTABLY, str(options.seed or 0), str(options.float64), *command]
    elif options.float64 or options.seed is not None:
        errors.append("--seed and --float64 need --portable.")
    for backend in [] if errors else backends:
        outcome = processes.run(backend, command, options.timeout)
        runs[backend] = outcome.values
        if outcome.problem:
            print(f"--- output on {backend} ---\n{outcome.output[-8000:]}", file=sys.stderr)
            errors.append(f"The run on {backend} {outcome.problem}.")
    if not errors and not (rows := differences.compare(runs, options.rtol, options.atol)):
        other_way = "call `fit`" if options.portable else "pass --portable to compare each `fit`"
        errors.append(
            "Nothing was recorded. Call multigrad.testing.record or record_model in the script, or "
            f"{other_way}."
        )
    first = next((row.name for row in rows if row.problem), None)
    agree = not errors and first is None
    if options.json:
        values = [dataclasses.asdict(row) for row in rows]
        for value in values:
            value["difference"] = None if value["difference"] == math.inf else value["difference"]
        report = {"agree": agree, "backends": backends, "first_divergence": first}
        print(json.dumps({**report, "errors": errors, "values": values}, indent=2))
    elif errors:
        print("\n".join(errors), file=sys.stderr)
    else:
        within = f"atol={options.atol:g}, rtol={options.rtol:g}"
        advice = f"{_ROUNDING if options.portable else _DRAWS} {_GPU}"
        verdict = (
            f"agree ({within})." if agree else f"differ, first at {first!r} ({within}).\n{advice}"
        )
        print(f"{differences.table(rows)}\n\n{', '.join(backends)} {verdict}")
    return 0 if agree else 2 if errors else 1


def _usage_errors(script: Path, backends: Sequence[str], available: dict[str, bool]) -> list[str]:
    errors = [] if script.is_file() else [f"There is no script at {script}."]
    for name in backends:
        if name not in available:
            errors.append(f"No plugin is named {name!r}. Choose from {', '.join(available)}.")
        elif not available[name]:
            errors.append(f"{name} is not installed. Run `{install_command(name)}`.")
    if len(backends) < 2:
        errors.append(
            f"A comparison needs at least two backends, and has {len(backends)}. "
            "`multigrad backends` says how to install more."
        )
    return errors
