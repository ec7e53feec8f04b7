import argparse
import signal
import sys
import time
from pathlib import Path

from kvrelay.bench.gpu.supervisor import STAGES, run_stages


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m kvrelay.bench.gpu", description="Check and time kvrelay on one GPU."
    )
    parser.add_argument("--out", type=Path, metavar="DIR", help="where gpu.json goes (default: a new folder here)")
    parser.add_argument("--dry-run", action="store_true", help="run every stage on the CPU at a tiny size")
    names = [stage.name for stage in STAGES]
    parser.add_argument(
        "--stages",
        nargs="+",
        choices=names,
        default=names,
        metavar="NAME",
        help=f"run only some of: {', '.join(names)}",
    )
    arguments = parser.parse_args()
    stages = [stage for stage in STAGES if stage.name in arguments.stages]
    out = arguments.out or Path(time.strftime("gpu-check-%Y%m%d-%H%M%S"))
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        out.mkdir(parents=True, exist_ok=arguments.out is not None)
        passed = run_stages(stages, out / "gpu.json", arguments.dry_run)
    except OSError as error:
        sys.exit(f"The GPU check cannot write its files: {error}")
    except KeyboardInterrupt:
        sys.exit(f"Interrupted. The stages that ended are in {out / 'gpu.json'}.")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
