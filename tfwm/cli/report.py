"""`tfwm report`."""

import argparse
import logging
from collections.abc import Sequence
from pathlib import Path

from tfwm.analysis.runs import Run, find_runs
from tfwm.cli.data import parse_columns
from tfwm.cli.startup import load_tensorflow
from tfwm.core.errors import UsageError, choose, import_extra
from tfwm.core.files import atomic_write

log = logging.getLogger("tfwm")


def report(args: argparse.Namespace, column_flags: Sequence[str]) -> int:
    columns = parse_columns(column_flags)
    if (run := Run.read(Path(args.run).expanduser())) is None:
        example = find_runs([args.run])[0].path
        raise UsageError(f"{args.run} is a folder of runs. Name one of them, such as {example}.")
    out = Path(args.out).expanduser() if args.out else run.path / "report.html"
    if out.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"--out is {args.out}; end it in .html.")
    which = choose(args.checkpoint, ("latest", "best"), "checkpoint")
    if args.dataset and not Path(args.dataset).expanduser().exists():
        raise UsageError(f"There is no dataset at '{args.dataset}': no such file or folder.")
    for module in ("jinja2", "matplotlib"):
        import_extra(module, "plot", "tfwm report")
    from tfwm.analysis.report.examination import Examination
    from tfwm.analysis.report.page import render

    examination = Examination(run, which, trust=args.trust, film=args.video)
    if examination.checkpoint:
        load_tensorflow()
        examination.probe_agent(examination.checkpoint, args.dataset, columns)
    page = render(examination, show_args=args.show_args)
    with atomic_write(out) as file:
        file.write(page.encode(errors="replace"))
    for note in examination.notes:
        log.info("%s", " ".join(note).strip())
    for finding in examination.findings:
        print(f"{finding.title}. {finding.evidence}")
    if not examination.is_complete:
        print("Not every check could be made, so this does not show that the run is sound.")
    elif not examination.findings:
        print("No findings.")
    log.info("Wrote %s", out)
    return 0
