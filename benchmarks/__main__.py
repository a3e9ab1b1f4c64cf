import argparse
import re

from benchmarks import cpu
from benchmarks.work import GROUPS

parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Time nearfar beside its peers on the CPU.")
parser.add_argument("--group", choices=GROUPS, action="append", help="only these groups of rows")
parser.add_argument("--match", default="", help="only the rows in whose names this regular expression is found")
parser.add_argument("--alone", action="store_true", help="leave the peers out")
parser.add_argument("--everyone", action="store_true", help="list every peer, not only the fastest")
options = parser.parse_args()

works = [work for group in options.group or GROUPS for work in GROUPS[group] if re.search(options.match, str(work))]
cpu.report(works, options.alone, options.everyone)
