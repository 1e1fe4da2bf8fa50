"""Works Python: its compiler, numbers, text, threads, exceptions and signal handlers."""

import argparse
import ast
import decimal
import difflib
import hashlib
import json
import os
import pickle
import re
import signal
import sys
import threading
import traceback
import zlib
from pathlib import Path
from xml.etree import ElementTree

digest = hashlib.sha256()


def note(value):
    digest.update(repr(value).encode())
    print(digest.hexdigest()[:12])


def interrupt(number, frame):
    raise TimeoutError(number)


def descend(depth):
    return sorted([depth], key=lambda n: descend(n + 1))


for module in (argparse, ast, difflib, pickle):
    source = Path(module.__file__).read_text()
    again = ast.unparse(tree := ast.parse(source))
    note(compile(tree, "source", "exec").co_code)
    note(list(difflib.unified_diff(source.splitlines()[:600], again.splitlines()[:600])))
    words = sorted(set(re.findall(r"\w{4,}", source)), key=str.swapcase)
    note(zlib.compress(json.dumps(pickle.loads(pickle.dumps(words))).encode("utf-16")))

note([pow(3, 5000, 10**n + 7) for n in range(1, 300)])
note((decimal.Decimal(2).sqrt(), complex(1, 2) ** 0.5, f"{1e300 / 7:.40e}", 7**4000 // 11**3000))
note(ElementTree.tostring(ElementTree.fromstring("<a>" + "<b c='d'>é</b>" * 999 + "</a>")))

signal.signal(signal.SIGVTALRM, interrupt)
FAILURES = ["1 / 0", "descend(0)", "int('x')", "{}[1]", "(", "open('missing')", "b'\\xff'.decode()"]
FAILURES += ["signal.setitimer(signal.ITIMER_VIRTUAL, 0.002), any(0 for _ in iter(int, 1))"]
for failure in FAILURES * 5:
    try:
        eval(failure)
    except Exception as error:
        note(traceback.format_exception_only(error))

sums = {}
threads = [
    threading.Thread(target=lambda n=n: sums.update({n: sum(map(hash, range(n, 10**6, 3)))}))
    for n in range(4)
]
for action in (threading.Thread.start, threading.Thread.join):
    list(map(action, threads))
note(sorted(sums.items()))
sys.stdout.flush()
if (child := os.fork()) == 0:
    os.kill(os.getpid(), signal.SIGTERM)
note(os.waitpid(child, 0)[1])
