"""The web page, in Chromium."""

import base64
import json
import re

import numpy as np
from benchmarks.machines import machine
from benchmarks.pictures import png
from PIL import Image
from playwright.sync_api import expect

import llmrun
from tests.support import tiny_vision
from tests.support.processes import running_server

REPLY = """\
# Title
Some **bold**ness, ***slanted*** and `<code>` text, 2*3*4 and snake_case_name.

1. One
   - Inner
   ```md
```unindented
   ```
2. Two [link](https://example.org/a) [trap](javascript:alert(1)) ![pixel](https://example.org/p.png)

| A | B |
|---|---|
| <b>1</b> | 2 |

> <img src=x onerror="window.hacked=1"><script>window.hacked=1</script>

```html
<script>window.hacked=1</script>"""


def test_with_a_key_and_the_keyboard_alone(visit, server):
    page = visit(server.url)
    expect(page.locator("#key")).to_be_focused()
    page.keyboard.type("wrong\n")
    expect(page.get_by_text("That key was refused.")).to_be_visible()
    page.keyboard.type("second\n")
    expect(page.locator("#state")).to_have_text("ready")
    expect(page.locator("#prompt")).to_be_focused()
    page.keyboard.press("Shift+Tab")
    for key in ("Enter", "Tab", "Tab", "0", "Tab", "1", "2", *["Tab"] * 5):
        page.keyboard.press(key)
    page.keyboard.type("What is the capital of France?\n")
    expect(page.locator("article footer")).to_contain_text("tokens at")
    expect(page.locator("article.assistant")).to_contain_text("Paris")
    for key in ("Tab", "Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#events")).to_contain_text("Cache flushed.")

    page.locator("#prompt").fill("word " * 300)
    page.keyboard.press("Enter")
    expect(page.locator("article .error")).to_contain_text("maximum context length is 256")
    expect(page.locator("article .error")).to_contain_text("Press New chat, or edit")
    expect(page.locator("article .error")).not_to_contain_text("-c")
    page.reload()
    expect(page.locator("article.user")).to_have_text(["What is the capital of France?", "word " * 300])
    page.locator("#prompt").fill("And of Italy?")
    page.keyboard.press("Enter")
    expect(page.locator("article.assistant").last).to_contain_text("Rome")


def test_on_a_phone_markdown_is_drawn_and_html_stays_text(visit, tiny_server):
    page = visit(tiny_server.url, viewport={"width": 360, "height": 700}, is_mobile=True, has_touch=True)
    events = (json.dumps({"choices": [{"delta": {"content": letter}}]}) for letter in REPLY)
    body = "".join(f"data: {each}\n\n" for each in (*events, "[DONE]"))
    page.route("**/v1/chat/completions", lambda route: route.fulfill(body=body, content_type="text/event-stream"))
    expect(page.locator("#state")).to_have_text("ready")
    page.locator("#prompt").fill("<i>Hi</i> " + "w" * 200)
    page.get_by_role("button", name="Send").tap()
    reply = page.locator("article.assistant")
    for selector, texts in {
        "pre": ["```unindented", "<script>window.hacked=1</script>"],
        "h3": ["Title"],
        "strong": ["bold", "slanted"],
        "em": ["slanted"],
        "p code": ["<code>"],
        "ol > li > ul > li": ["Inner"],
        "td": ["<b>1</b>", "2"],
        "a": ["link", "pixel"],
    }.items():
        expect(reply.locator(selector)).to_have_text(texts)
    expect(reply.locator("blockquote")).to_contain_text("<img src=x")
    expect(page.locator("#messages :is(img, script, b, i)")).to_have_count(0)
    assert page.evaluate("[window.hacked, document.documentElement.scrollWidth]") == [None, 360]


def test_the_cluster_its_controls_and_a_failover(visit, tiny_path, own_home):
    with machine("attic") as attic, running_server(tiny_path, "--layers", "CPU=2,attic=4", "-t", 1) as server:
        page = visit(server.url)
        expect(page.locator("#blocks div")).to_have_text(["CPU 0–1", "attic 2–5"])
        expect(page.locator("#devices li").last).to_contain_text("link")
        page.get_by_role("button", name="Empty device cache").click()
        expect(page.locator("#devices li").last).to_contain_text("KV 0 MiB")
        page.get_by_role("button", name="Pause").click()
        expect(page.locator("#state")).to_have_text("paused")
        page.locator("#prompt").fill("Hi")
        page.locator("#prompt").press("Enter")
        expect(page.locator("#figures div").nth(1)).to_have_text("Requests1")
        page.keyboard.press("Escape")
        expect(page.locator("#figures div").nth(1)).to_have_text("Requests0")
        page.get_by_role("button", name="Resume").click()

        with llmrun.connect(server.url).stream("Hi", ignore_eos=True):
            expect(page.locator(".busy")).to_have_text(re.compile(r"busy [1-9]\d*%"))
        attic.kill()
        expect(page.locator("#events")).to_contain_text("Failover")
        expect(page.locator("#blocks div")).to_have_text(["CPU 0–5"])
        expect(page.locator("#devices .away")).to_contain_text("attic")


SEND_FILE = """([kind, data]) => {
    const files = new DataTransfer();
    const bytes = Uint8Array.from(atob(data), (each) => each.charCodeAt(0));
    files.items.add(new File([bytes], "a.png", {type: "image/png"}));
    const init = {clipboardData: files, dataTransfer: files, bubbles: true, cancelable: true};
    document.activeElement.dispatchEvent(kind === "paste" ? new ClipboardEvent(kind, init) : new DragEvent(kind, init));
}"""


def test_images_are_picked_pasted_and_dropped_and_stay_if_the_model_cannot_see(visit, tiny_server, tmp_path):
    noise = png(Image.fromarray(np.random.default_rng(0).integers(0, 256, (700, 900, 3), np.uint8)))
    small = base64.b64encode(png(tiny_vision.picture(1))).decode()
    with running_server(tiny_vision.write("gemma3", tmp_path), "-c", 512, "--local") as server:
        page = visit(server.url)
        with page.expect_file_chooser() as chooser:
            page.get_by_role("button", name="Image").click()
        files = {"large.png": noise, "notes.png": b"text"}
        chooser.value.set_files([{"name": x, "mimeType": "image/png", "buffer": data} for x, data in files.items()])
        expect(page.locator("#composer-error")).to_contain_text("notes.png is not an image")
        for kind in ("paste", "drop", "drop"):
            page.evaluate(SEND_FILE, [kind, small])
        expect(page.locator("#attached img")).to_have_count(4)
        page.get_by_role("button", name="Remove this image").last.click()
        page.get_by_text("Settings and export").click()
        page.locator("#max_tokens").fill("20")
        page.locator("#prompt").fill("Hi")
        page.keyboard.press("Enter")
        expect(page.locator("article footer")).to_contain_text("0 of 302 prompt tokens")  # 94 for each image
        expect(page.locator("#send")).to_have_text("Send")
        page.reload()
        expect(page.locator("#attached img")).to_have_count(0)
        expect(page.locator("article.user img")).to_have_count(3)
        expect(page.locator("article.user img").first).to_have_js_property("naturalWidth", 900)

    page = visit(tiny_server.url)
    expect(page.get_by_role("button", name="Image")).to_be_disabled()
    page.evaluate(SEND_FILE, ["paste", small])
    page.keyboard.press("Enter")
    expect(page.locator("#composer-error")).to_contain_text("no vision")
    expect(page.locator("#attached img")).to_have_count(1)
