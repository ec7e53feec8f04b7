"""Measures compacted contexts, and margin notes. A run skips what its results file has, and then prints that file."""

import argparse
import asyncio
import sys
from itertools import product
from pathlib import Path

from benchmarks.compaction.chart import draw_chart
from benchmarks.compaction.cost import measure_cost
from benchmarks.compaction.documents import make_document
from benchmarks.compaction.margin_accuracy import measure_margins
from benchmarks.compaction.quality import measure_quality
from benchmarks.compaction.records import Method, Quality, Results, Subject
from benchmarks.compaction.serving import measure_serving
from benchmarks.compaction.tables import print_results
from kvrelay.api.tokenization.tokenizer import Tokenizer
from kvrelay.bench.server import SMALL_MODEL
from kvrelay.cache.recipe import MAX_RATIO, MIN_RATIO
from kvrelay.errors import KvrelayError
from kvrelay.models.hub import locate
from kvrelay.units import parse_rate

PARTS = {
    "quality": "score compacted states beside the whole KV cache, and beside its first and last tokens",
    "growth": "score a context that grew by appends beside one that was compacted once",
    "cost": "measure the time and the peak memory of compacting",
    "server": "measure bytes, TTFT and TPOT through a server",
    "margins": "ask the questions with and without margin notes",
}


def parse_arguments(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compaction", description=__doc__)
    parts = parser.add_subparsers(dest="part", required=True)
    for name, description in PARTS.items():
        part = parts.add_parser(name, help=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
        part.add_argument("results", type=Path, help="a file of JSON lines, to which results are appended")
        part.add_argument("texts", type=Path, nargs="+", help="a file whose name ends in .py is code")
        part.add_argument("--model", default=SMALL_MODEL, help="a folder, or a name on the hub")
        part.add_argument("--tokens", type=int, nargs="+", default=[6000], help="the documents' lengths")
        part.add_argument("--passages", type=int, default=1, help="this many documents are made from each text")
        if name == "margins":
            continue
        ratios, allowed = [2, 4, 8, 16] if name == "quality" else [8], range(MIN_RATIO, MAX_RATIO + 1)
        part.add_argument(
            "--ratios", type=int, nargs="+", default=ratios, choices=allowed, metavar="N", help="of bytes"
        )
        if name == "server":
            part.add_argument("--links", type=parse_rate, nargs="+", default=[125e6], help="rates, such as 1Gbit")
    report = parts.add_parser("report", help="print the results of one or more files")
    report.add_argument("results", type=Path, nargs="+")
    report.add_argument("--chart", type=Path, help="also draw the quality part's results in this image")
    return parser.parse_args(words)


def measure(arguments: argparse.Namespace, results: Results) -> None:
    tokenizer = Tokenizer(locate(arguments.model))
    for text, length, passage in product(arguments.texts, arguments.tokens, range(arguments.passages)):
        subject = Subject(arguments.model, length, text.name, passage)
        document = make_document(tokenizer, text, length, passage)
        match arguments.part:
            case "quality" | "growth":
                other: Method = "grown" if arguments.part == "growth" else "first and last"
                cases: list[tuple[Method, int]] = [("whole", 1)]
                for ratio in arguments.ratios:
                    cases += [("compacted", ratio), (other, ratio)]
                measure_quality(subject, document, cases, results)
            case "cost":
                for ratio in arguments.ratios:
                    measure_cost(subject, document.tokens, ratio, results)
            case "server":
                ratios, links = arguments.ratios, arguments.links
                asyncio.run(measure_serving(subject, document.tokens, tokenizer, ratios, links, results))
            case "margins":
                measure_margins(subject, document, tokenizer, results)


def main(words: list[str]) -> None:
    arguments = parse_arguments(words)
    if arguments.part == "report":
        results = Results(arguments.results)
    else:
        arguments.results.touch()
        results = Results([arguments.results])
        measure(arguments, results)
    print_results(results)
    if arguments.part == "report" and arguments.chart:
        if not results.of(Quality):
            sys.exit("There is nothing to draw: run the quality part first.")
        draw_chart(results.of(Quality), arguments.chart)


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except (KvrelayError, OSError) as error:
        sys.exit(str(error))
