"""The web page in daily use, in Chromium: its conversations, its menu of models, and what can go wrong."""

import json
import re
import signal

import pytest
from playwright.sync_api import expect

import llmrun
from llmrun.cli.interactive.conversation import Conversation
from tests.support import tiny
from tests.support.hub import running_hub
from tests.support.processes import running_server, wait_until

PHONE = {"viewport": {"width": 390, "height": 740}, "is_mobile": True, "has_touch": True}
PRESETS = """
load = { context = 2048, threads = 1, local = true }
presets.vectors = { model = "vectors.gguf", pinned = true }
presets.a = { model = "m.gguf", pinned = true, sampling = { max_tokens = 3, logit_bias = { 97 = 100 } } }
presets.b = { model = "m.gguf", sampling = { max_tokens = 3, logit_bias = { 98 = 100 } } }
presets.cold = { model = "m.gguf", load.context = 512 }
"""
# Has the next replies come only as the test writes them, with `write(text)` and `finish()`.
SCRIPTED_REPLIES = """() => {
    const realFetch = fetch;
    window.fetch = (path, options) => {
        if (!path.includes("chat/completions")) return realFetch(path, options);
        return new Response(new ReadableStream({ start(stream) {
            const send = (data) => stream.enqueue(new TextEncoder().encode(`data: ${data}\\n\\n`));
            window.write = (content) => send(JSON.stringify({ choices: [{ delta: { content } }] }));
            window.finish = () => send("[DONE]");
        }}));
    };
}"""


@pytest.fixture(scope="module")
def hub(tiny_path):
    with running_hub() as hub:
        hub.repos["me/tiny"] = {"t-Q8_0.gguf": tiny_path.read_bytes()}
        yield hub


@pytest.fixture(scope="module")
def several(hub, tmp_path_factory):
    folder = tmp_path_factory.mktemp("several")
    tiny.write("llama", folder / "m.gguf")
    tiny.write("llama", folder / "vectors.gguf", metadata={"llama.pooling_type": 1})
    (folder / "presets.toml").write_text(PRESETS)
    variables = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "HF_HUB_CACHE": folder / "hf", "LLMRUN_HOME": folder}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, str(value))
        with running_server("--presets", folder / "presets.toml") as server:
            patch.undo()
            yield server


@pytest.fixture
def page(visit, several):
    return ready(visit(several.url, permissions=["clipboard-read", "clipboard-write"]))


@pytest.fixture
def paused(several):
    model = llmrun.connect(several.url, "a")
    model.pause()
    yield model
    model.resume()


def ready(page):
    expect(page.locator("#state")).to_have_text(re.compile("ready|paused"))
    return page


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def send(page, text):
    page.locator("#prompt").fill(text)
    page.locator("#send").click()
    expect(page.locator("article.user").last).to_have_text(text)


def ask(page, text):
    send(page, text)
    expect(page.locator("#send")).to_have_text("Send")


def expect_texts(page, *texts):
    expect(page.locator("article.user, article.assistant > div")).to_have_text(list(texts))


def test_a_conversation_outlasts_its_tab_a_reload_in_mid_reply_and_a_new_chat(page, several):
    ask(page, "One")
    page.evaluate(SCRIPTED_REPLIES)
    send(page, "Two")
    page.evaluate("write('Half a')")
    expect_texts(page, "One", "aaa", "Two", "Half a")
    page.locator("#prompt").fill("A draft")
    page.reload()
    expect_texts(page, "One", "aaa", "Two", "Half a")
    expect(page.locator("#prompt")).to_have_value("A draft")

    other = page.context.new_page()
    other.goto(several.url)
    expect_texts(ready(other), "One", "aaa", "Two", "Half a")
    button(page, "New chat").click()
    ask(ready(page), "Three")
    page.close()
    expect(other.locator("nav button")).to_have_text(["Three", "One"])
    button(other, "Three").click()
    expect_texts(other, "Three", "aaa")
    other.on("dialog", lambda dialog: dialog.accept())
    other.get_by_text("Settings and export").click()
    button(other, "Delete this chat").click()
    other.reload()
    expect(other.locator("nav button")).to_have_text(["One"])


def test_the_conversation_of_an_earlier_page_is_taken_over(page):
    messages = [{"role": "user", "content": "Old"}, {"role": "assistant", "content": "Kept", "reasoning_content": ""}]
    page.evaluate("text => sessionStorage.setItem('chat-v1', text)", json.dumps(messages))
    page.reload()
    expect_texts(page, "Old", "Kept")


def test_settings_and_the_model_stay_with_their_conversation_and_are_exported(page):
    page.get_by_text("Settings and export").click()
    page.locator("#system").fill("Be brief.")
    page.locator("#max_tokens").fill("2")
    page.locator("#model").select_option("b")
    page.reload()
    with page.expect_request("**/chat/completions") as request:
        ask(ready(page), "Hi")
    assert request.value.post_data_json["messages"][0] == {"role": "system", "content": "Be brief."}
    expect_texts(page, "Hi", "bb")

    button(page, "New chat").click()
    page.locator("#model").select_option("a")
    page.get_by_text("Settings and export").click()
    page.locator("#system").fill("Other.")
    button(page, "Hi").click()
    expect(page.locator("#model")).to_have_value("b")
    expect(page.locator("#system")).to_have_value("Be brief.")
    files = []
    for kind in ("JSON", "Markdown"):
        with page.expect_download() as download:
            button(page, f"Export {kind}").click()
        files.append(download.value.path())
    chat = Conversation.load(files[0])
    assert (chat.system, chat.settings, chat.messages[1]["content"]) == ("Be brief.", {"max_tokens": 2}, "bb")
    assert files[1].read_text() == "## System prompt\n\nBe brief.\n\n## You\n\nHi\n\n## b\n\nbb\n"


def test_retry_and_edit_lose_nothing(page):
    ask(page, "One")
    ask(page, "Two")
    page.locator("#model").select_option("b")
    button(page, "Retry").last.click()
    expect_texts(page, "One", "aaa", "Two", "bbb")
    page.route("**/chat/completions", lambda route: route.abort(), times=1)
    button(page, "Retry").last.click()
    expect(page.locator("#composer-error")).to_have_text("The server doesn't answer. The earlier reply stays.")
    expect_texts(page, "One", "aaa", "Two", "bbb")
    button(page, "Edit").first.click()
    page.get_by_label("Your message").fill("Uno")
    button(page, "Send again").click()
    expect_texts(page, "Uno", "bbb")
    button(page, "One").click()
    page.evaluate(SCRIPTED_REPLIES)
    button(page, "Retry").last.click()
    expect_texts(page, "One", "aaa", "Two", "")
    page.reload()
    expect_texts(page, "One", "aaa", "Two", "bbb", "Two", "")


def test_two_tabs_that_change_one_conversation_both_keep_their_version(page, several):
    page.evaluate(SCRIPTED_REPLIES)
    send(page, "One")
    other = page.context.new_page()
    other.goto(several.url)
    ask(ready(other), "Two")
    page.evaluate("write('Mine'); finish()")
    expect_texts(page, "One", "Mine")
    expect_texts(other, "One", "", "Two", "aaa")
    expect(other.locator("nav button")).to_have_count(2)


def test_it_opens_on_a_model_that_chats_and_labels_the_others(page):
    expect(page.locator("#model")).to_have_value("a")
    expect(page.locator("#model option")).to_have_text(["vectors (embeddings)", "a", "b", "cold"])
    page.locator("#model").select_option("vectors")
    page.locator("#prompt").fill("Hi")
    page.locator("#send").click()
    expect(page.locator("#composer-error")).to_contain_text("writes no text")
    expect(page.locator("#prompt")).to_have_value("Hi")


def test_a_cold_models_plan_is_shown_without_loading_it(page):
    page.locator("#model").select_option("cold")
    button(page, "Show its plan").click()
    expect(page.locator("#blocks div")).to_have_text(["CPU 0–5"])
    expect(page.locator("#plan")).to_contain_text("tokens a second")
    expect(page.locator("#figures")).to_contain_text("Context512")
    expect(page.locator("#state")).to_have_text("unloaded")


@pytest.mark.parametrize("has_clipboard_api", [True, False])
def test_text_keeps_its_characters_and_its_selection_and_can_be_copied(page, has_clipboard_api):
    start = r"Call __init__ and x._a_ in C:\Users\_me, C:\A B\.ssh\_c, %HOME%\.x or \\host\_share, __not this__."
    end = " More **bold**.\n\n```py\nx = __a__\n```"
    page.evaluate(SCRIPTED_REPLIES)
    page.evaluate("window.clipboard = navigator.clipboard")
    if not has_clipboard_api:  # as over plain HTTP from another machine
        page.evaluate("Object.defineProperty(navigator, 'clipboard', { value: undefined })")
    send(page, "Hi")
    page.evaluate("text => write(text)", start)
    expect(page.locator("article.assistant p")).to_have_text(start.replace("__not this__", "not this"))
    page.evaluate(
        "const text = document.querySelector('article p').firstChild; getSelection().setBaseAndExtent(text, 0, text, 4)"
    )
    page.evaluate("text => { write(text); finish(); }", end)
    expect(page.locator("#send")).to_have_text("Send")
    assert page.evaluate("getSelection().toString()") == "Call"
    for name, text in (("Copy", start + end), ("Copy the code", "x = __a__")):
        button(page, name).click()
        page.wait_for_function("text => clipboard.readText().then((read) => read === text)", arg=text)
        assert page.evaluate("clipboard.readText()") == text


def test_a_double_click_or_escape_loses_no_message(page, paused):
    page.locator("#prompt").fill("One")
    page.locator("#send").dblclick()
    wait_until(lambda: paused.status()["requests"] == 1)
    expect(page.locator("#send")).to_have_text("Stop")
    expect(page.locator("#waiting")).to_contain_text("Press Resume")
    page.locator("#prompt").fill("Two")
    page.keyboard.press("Escape")
    expect(page.locator("article footer")).to_contain_text("Stopped.")
    expect(page.locator("#prompt")).to_have_value("Two")
    paused.resume()
    button(page, "Retry").click()
    expect_texts(page, "One", "aaa")


def test_a_reload_is_pending_once_and_a_busy_flush_says_what_to_press(page, paused):
    send(page, "Hi")
    wait_until(lambda: paused.status()["requests"] == 1)
    button(page, "Flush cache").click()
    expect(page.locator("#outcome")).to_have_text(
        "A reply is open. Stop it or let it finish, and then press this again."
    )
    held = []
    page.route("**/reload", lambda route: held.append(route))
    for _ in range(3):
        page.locator("[value=reload]").click(force=True)
    expect(page.locator("#outcome")).to_contain_text("Reload is pending")
    paused.resume()
    expect_texts(page, "Hi", "aaa")
    (route,) = held
    route.continue_()
    expect(page.locator("#outcome")).to_have_text("The weights were read again.")


def test_on_a_phone_tables_stay_whole_and_results_are_near_their_button(visit, several):
    page = ready(visit(several.url, **PHONE))
    page.evaluate(SCRIPTED_REPLIES)
    send(page, "Hi")
    row = "|1,234,567.89" * 6
    page.evaluate("text => { write(text); finish(); }", f"{row}|\n{'|---' * 6}|\n{row}|")
    expect(page.locator("td")).to_have_count(6)
    lines = (
        "cell => { const range = new Range(); range.selectNodeContents(cell); return range.getClientRects().length; }"
    )
    assert page.locator("td").first.evaluate(lines) == 1
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    assert page.locator("#model").bounding_box()["width"] > 150
    button(page, "Flush cache").tap()
    expect(page.locator("#outcome")).to_have_text("Cache flushed.")
    expect(page.locator("#outcome")).to_be_in_viewport()


def test_a_pull_shows_progress_and_chooses_its_model(page, hub):
    page.locator("#pull-name").fill("me/missing")
    button(page, "Pull").click()
    expect(page.locator("#pull-outcome.error")).to_contain_text("me/missing")
    hub.is_slow = True
    page.locator("#pull-name").fill("hf.co/me/tiny")
    button(page, "Pull").click()
    expect(page.locator("#pull-outcome")).to_have_text(re.compile(r"\d+ MiB of \d+ MiB"))
    expect(page.locator("#pull-progress")).to_be_visible()
    hub.is_slow = False
    expect(page.locator("#model")).to_have_value("me/tiny:Q8_0")
    expect(page.locator("#state")).to_have_text("unloaded")


def test_a_frozen_or_killed_server_shows_as_offline(visit, several):
    """It comes last, since it ends the server."""
    page = ready(visit(several.url, **PHONE))
    page.locator("#events").scroll_into_view_if_needed()
    for stop in (lambda: several.process.send_signal(signal.SIGSTOP), several.kill):
        ready(page)
        stop()
        expect(page.locator("#state")).to_have_text("offline")
        expect(page.locator("#state")).to_be_in_viewport()
        expect(page.locator("#figures")).to_be_hidden()
        several.process.send_signal(signal.SIGCONT)
