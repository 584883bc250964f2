"""Each target takes any bytes through a reader, and returns its answer or its refusal."""

import functools
import io
import json
import tempfile
from pathlib import Path

from memprof.analysis.analyze import analyze
from memprof.common.errors import InputError
from memprof.explain.model import load_model
from memprof.explain.reader import explain_stream
from memprof.recording.reader import Reader
from memprof.report.explanation import print_explanation
from memprof.report.terminal import print_summary

MODEL = load_model(str(Path(__file__).parent.parent / "cases/models/llama-7b"))


def target(read):
    @functools.wraps(read)
    def run(data):
        output = io.StringIO()
        try:
            json.dumps(read(data, output).to_dict(), allow_nan=False)
        except InputError as error:
            return str(error)
        return output.getvalue()

    return run


@target
def explain(data, output):
    explanation = explain_stream(io.BytesIO(data), "input", MODEL)
    print_explanation(explanation, output)
    return explanation


@target
def report(data, output):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "input.memprof")
        path.write_bytes(data)
        analysis = analyze([Reader(path).read()])
        print_summary(analysis, output)
    return analysis


TARGETS = {"log": explain, "snapshot": explain, "recording": report}
