"""Open a page in headless Chromium, at mobile and desktop widths."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

WIDTHS = (390, 1280)
FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
# The policy stops any request before it is sent, and the listener records its URL.
REQUEST_MONITOR = """<head>
<meta http-equiv="Content-Security-Policy" content="default-src data: 'unsafe-inline'">
<script>
  window.faults = [];
  addEventListener("securitypolicyviolation", e => faults.push(`request to ${e.blockedURI}`));
</script>"""
# A headless window cannot be as narrow as a phone, but a frame can.
MEASUREMENT_SCRIPT = """<script>
onload = () => setTimeout(() => {
  const results = {};
  for (const frame of document.querySelectorAll("iframe")) {
    const root = frame.contentDocument.documentElement, faults = frame.contentWindow.faults;
    if (root.scrollWidth > root.clientWidth) faults.push(`overflow to ${root.scrollWidth} px`);
    for (const image of root.querySelectorAll("img")) {
      if (!image.naturalWidth) faults.push(`broken image: ${image.alt}`);
      if (image.getBoundingClientRect().right > root.clientWidth)
        faults.push(`clipped image: ${image.alt}`);
    }
    results[frame.width] = faults;
  }
  document.body.innerHTML = "<output></output>";
  document.querySelector("output").textContent = JSON.stringify(results);
}, 200);
</script>"""


def inspect_page(page, directory):
    """Return the faults at each width: overflow, network requests, broken or clipped images."""
    browser = shutil.which("chromium")
    if browser is None:
        pytest.skip("There is no chromium on PATH, so the page was not opened in a browser.")
    assert "<head>" in page
    source = html.escape(page.replace("<head>", REQUEST_MONITOR, 1))
    frames = "".join(
        f'<iframe width="{w}" height="800" srcdoc="{source}"></iframe>' for w in WIDTHS
    )
    frames_path = directory / "frames.html"
    frames_path.write_text(
        f'<!doctype html><meta charset="utf-8">{frames}{MEASUREMENT_SCRIPT}', encoding="utf-8"
    )
    command = [browser, *FLAGS, f"--user-data-dir={directory / 'profile'}"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        command.append("--no-sandbox")
    command += ["--virtual-time-budget=5000", "--dump-dom", frames_path.as_uri()]
    process = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    match = re.search(r"<output>(.*)</output></body>", process.stdout)
    assert match, process.stderr
    return {int(width): faults for width, faults in json.loads(html.unescape(match[1])).items()}
