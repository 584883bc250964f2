"""The HTML report."""

import html

from memprof.analysis.verdict import Analysis
from memprof.report.terminal import render_text


def render_fragment(analysis: Analysis) -> str:
    return f"<pre>{html.escape(render_text(analysis))}</pre>"


def render_page(analysis: Analysis) -> str:
    return f'<!doctype html><meta charset="utf-8"><title>memprof</title>{render_fragment(analysis)}'
