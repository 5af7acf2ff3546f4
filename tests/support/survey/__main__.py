import argparse
import sys

from survey.known import FAILING_ON_MLX, IN_FLOAT32, OPEN, SKIPPED
from survey.report import survey

parser = argparse.ArgumentParser("python -m survey", description="Fails on a silent difference.")
parser.add_argument("pattern", nargs="?", default="", help="runs only the cases that match")
parser.add_argument("--stock", action="store_true", help="without `mg.portable`")
parser.add_argument("--eager", action="store_true", help="not compiled, as `fit` would have it")
parser.add_argument("--float64", action="store_true")
parser.add_argument("--keep", metavar="FOLDER", help="where to leave each backend's arrays")
parser.add_argument("--backends", default="jax tensorflow torch", help='such as "jax mlx"')
options = parser.parse_args()
flags = [x for x in ("eager", "float64") if getattr(options, x)] + ["portable"] * (
    not options.stock
)
report = survey(options.backends.split(), options.pattern, flags, options.keep)

sections = {
    "Skipped": [f"{reason}: {names}" for reason, names in SKIPPED.items()],
    "Errors, which are not silent": [
        f"{name} on {backend}: {FAILING_ON_MLX.get(name, error) if backend == 'mlx' else error}"
        for name, errors in report.errors.items()
        for backend, error in errors.items()
    ],
    "Left open by mathematics": [f"{name}: {OPEN[name]}" for name in report.accepted],
    "Compared as float32": IN_FLOAT32.split("|") if options.float64 else [],
    "Unknown public names": report.unknown,
    "Silent differences": [f"{name}: {text}" for name, text in report.differences.items()],
}
for title, lines in sections.items():
    print(f"{title} ({len(lines)})", *lines, sep="\n  ", end="\n\n")
print(f"{len(report.differences)} of {report.count} cases differ silently.")
sys.exit(bool(report.differences or report.unknown))
