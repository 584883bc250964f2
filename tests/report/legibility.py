"""What the browser tests check text with."""

import re

import numpy as np

MARKUP = '</title></svg><b id="x">{{ 7 * 7 }} $\\bad$ &amp; "\x1b 模型'
TEXT_COLOURS = """() => [...document.querySelectorAll('.memprof *')]
  .filter(e => e.getClientRects().length && !e.closest('svg')
    && [...e.childNodes].some(n => n.nodeType == 3 && n.data.trim()))
  .map(e => {
    let under = e;
    while (getComputedStyle(under).backgroundColor == 'rgba(0, 0, 0, 0)') under = under.parentNode;
    return [getComputedStyle(e).color, getComputedStyle(under).backgroundColor];
  })"""


def luminance(colour):
    channels = np.array(re.findall(r"[\d.]+", colour)[:3], float) / 255
    linear = np.where(channels <= 0.04045, channels / 12.92, ((channels + 0.055) / 1.055) ** 2.4)
    return linear @ [0.2126, 0.7152, 0.0722]


def contrast(first, second):
    darker, lighter = sorted([luminance(first), luminance(second)])
    return (lighter + 0.05) / (darker + 0.05)
