"""Chromium and Firefox behind one small interface, so that each test of the page runs in both. WebKit has a part of it.

A browser has one tab, which shows a local file. Its methods are:

    open(path, size, scripts=True, dark=False)    show a file in a viewport of some size
    evaluate(function, *arguments)                call a JavaScript function there, even with scripts off
    move(x, y), click(x, y), drag(x, y, to_x)     real input, at a place in the viewport
    press(key)                                    a key of KEY_CODES
    screenshot()                                  the viewport, as a PNG
    complaints()                                  the errors that pages have raised since the last call
"""

import base64
import json
import os
import signal
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager
from typing import NamedTuple

from playwright.sync_api import sync_playwright


class Size(NamedTuple):
    width: int
    height: int


# ---- Chromium, through Playwright

QUIET = (
    "--disable-gpu --disable-quic --no-first-run "
    "--disable-background-networking --disable-component-update --disable-sync"
)
# Even a quiet Chromium looks up Google's hosts, unless it is told that no name exists.
CHROMIUM_FLAGS = [*QUIET.split(), "--host-resolver-rules=MAP * ~NOTFOUND"]


class Chromium:
    def __init__(self, browser):
        self.page = browser.new_page()
        self.devtools = self.page.context.new_cdp_session(self.page)
        self.trouble = []
        self.page.on("console", lambda message: self.trouble.append(message.text))
        self.page.on("pageerror", lambda error: self.trouble.append(str(error)))
        self.page.on("request", self.check_request)

    def check_request(self, request):
        if not request.is_navigation_request():
            self.trouble.append(f"asked for {request.url}")

    def open(self, path, size, *, scripts=True, dark=False):
        self.page.set_viewport_size(size._asdict())
        self.page.emulate_media(color_scheme="dark" if dark else "light")
        self.devtools.send("Emulation.setScriptExecutionDisabled", {"value": not scripts})
        self.page.goto(path.as_uri())

    def evaluate(self, function, *arguments):
        return self.page.evaluate(f"values => ({function})(...values)", list(arguments))

    def move(self, x, y):
        self.page.mouse.move(x, y)

    def click(self, x, y):
        self.page.mouse.click(x, y)

    def drag(self, x, y, to_x):
        self.move(x, y)
        self.page.mouse.down()
        self.move(to_x, y)
        self.page.mouse.up()

    def press(self, key):
        self.page.keyboard.press(key)

    def screenshot(self):
        return self.page.screenshot()

    def complaints(self):
        found = self.trouble
        self.trouble = []
        return found


@contextmanager
def chromium(program, folder):
    """A running Chromium. Playwright gives it a profile of its own, so only downloads would go to `folder`."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=CHROMIUM_FLAGS, downloads_path=folder)
        yield Chromium(browser)


# ---- Firefox, through Marionette
#
# Playwright drives only its own build of Firefox. Every stock Firefox has Marionette, whose protocol is short enough
# to speak here: https://firefox-source-docs.mozilla.org/testing/marionette/Protocol.html

PATIENCE_S = 120
FIREFOX_PREFERENCES = {
    "marionette.port": 0,  # any free port, which Firefox then writes into its profile
    # Marionette itself turns off updates, telemetry and most other traffic, but only once it has started.
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "services.settings.server": "data:,#remote-settings-dummy/v1",
    "app.normandy.enabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "datareporting.healthreport.uploadEnabled": False,
    "dom.push.connection.enabled": False,
    "media.gmp-manager.updateEnabled": False,
    # Start with an empty tab, and no spare processes.
    "browser.startup.page": 0,
    "browser.newtabpage.enabled": False,
    "browser.newtab.preload": False,
    "dom.ipc.processPrelaunch.enabled": False,
    # As on a phone, scroll bars take no room.
    "ui.useOverlayScrollbars": 1,
}
FIREFOX_ENVIRONMENT = {
    "MOZ_DISABLE_NONLOCAL_CONNECTIONS": "1",  # Firefox stops, rather than connect to another machine
    "MOZ_CRASHREPORTER_DISABLE": "1",
    "MOZ_HEADLESS_WIDTH": "1600",
    "MOZ_HEADLESS_HEIGHT": "1400",
}
# A window cannot be as narrow as a phone, so the tab is sized inside it.
PREPARE_TAB = """(width, height, scripts, dark) => {
  Services.prefs.setBoolPref("javascript.enabled", scripts);
  Services.prefs.setIntPref("layout.css.prefers-color-scheme.content-override", dark ? 0 : 1);
  const tab = window.gBrowser.selectedBrowser;
  tab.style.minWidth = tab.style.maxWidth = `${width}px`;
  tab.style.minHeight = tab.style.maxHeight = `${height}px`;
  tab.getBoundingClientRect();  // lays it out at once
}"""
TAKE_PAGE_ERRORS = """() => {
  const errors = Services.console.getMessageArray().filter(message => message instanceof Ci.nsIScriptError);
  Services.console.reset();
  const ofPages = errors.filter(error => error.sourceName.startsWith("file:"));
  return ofPages.filter(error => error.flags === error.errorFlag).map(error => error.errorMessage);
}"""
KEY_CODES = {"Enter": "\ue007", "ArrowLeft": "\ue012", "ArrowRight": "\ue014", "ArrowDown": "\ue015"}  # WebDriver's


class WebDriverInput:
    """The pointer and the keys of a browser that can `perform` WebDriver's actions."""

    def act(self, device, *actions):
        self.perform([{"type": device, "id": device, "actions": actions}])

    def move(self, x, y):
        self.act("pointer", {"type": "pointerMove", "x": round(x), "y": round(y)})

    def click(self, x, y):
        self.drag(x, y, x)

    def drag(self, x, y, to_x):
        self.move(x, y)
        pull = {"type": "pointerMove", "x": round(to_x), "y": round(y)}
        self.act("pointer", {"type": "pointerDown", "button": 0}, pull, {"type": "pointerUp", "button": 0})

    def press(self, key):
        self.act("key", {"type": "keyDown", "value": KEY_CODES[key]}, {"type": "keyUp", "value": KEY_CODES[key]})


class Marionette:
    """A connection to Firefox. Each message is its length in bytes, a colon, and JSON."""

    def __init__(self, stream):
        self.stream = stream
        self.sent = 0
        self.receive()  # Firefox's greeting

    def receive(self):
        digits = b""
        while (byte := self.stream.read(1)) != b":":
            if not byte:
                raise ConnectionError("Firefox closed the connection")
            digits += byte
        return json.loads(self.stream.read(int(digits)))

    def send(self, command, **parameters):
        """The result of a command."""
        self.sent += 1
        message = json.dumps([0, self.sent, command, parameters]).encode()
        self.stream.write(b"%d:%s" % (len(message), message))
        self.stream.flush()
        _kind, _number, error, result = self.receive()
        if error:
            raise RuntimeError(f"{command}: {error['error']}: {error['message']}")
        return result


class Firefox(WebDriverInput):
    def __init__(self, marionette):
        self.send = marionette.send
        self.send("WebDriver:NewSession")

    def open(self, path, size, *, scripts=True, dark=False):
        self.evaluate_in_window(PREPARE_TAB, size.width, size.height, scripts, dark)
        self.send("WebDriver:Navigate", url=path.as_uri())

    def evaluate(self, function, *arguments):
        script = f"return ({function})(...arguments)"
        return self.send("WebDriver:ExecuteScript", script=script, args=arguments, sandbox="default")["value"]

    def evaluate_in_window(self, function, *arguments):
        """Like `evaluate`, in Firefox's own window and not in the page."""
        self.send("Marionette:SetContext", value="chrome")
        try:
            return self.evaluate(function, *arguments)
        finally:
            self.send("Marionette:SetContext", value="content")

    def perform(self, actions):
        self.send("WebDriver:PerformActions", actions=actions)

    def screenshot(self):
        return base64.b64decode(self.send("WebDriver:TakeScreenshot", full=False)["value"])

    def complaints(self):
        return self.evaluate_in_window(TAKE_PAGE_ERRORS)


def marionette_port(process, profile):
    """The port on which a Firefox that is starting will listen."""
    announcement = profile / "MarionetteActivePort"
    deadline = time.monotonic() + PATIENCE_S
    while process.poll() is None and time.monotonic() < deadline:
        if announcement.exists() and (port := announcement.read_text()):
            return int(port)
        time.sleep(0.05)
    raise RuntimeError(f"Firefox did not start: see {profile / 'output.txt'}")


@contextmanager
def firefox(program, folder):
    """A running Firefox, whose profile and home are `folder`."""
    lines = [f'user_pref("{name}", {json.dumps(value)});' for name, value in FIREFOX_PREFERENCES.items()]
    (folder / "user.js").write_text("\n".join(lines))
    command = [program, "--headless", "--no-remote", "--profile", folder, "--marionette"]
    command.append("--remote-allow-system-access")  # for `evaluate_in_window`
    environment = {"PATH": os.environ["PATH"], "HOME": str(folder), **FIREFOX_ENVIRONMENT}
    with (folder / "output.txt").open("w") as output:
        process = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
    try:
        address = ("127.0.0.1", marionette_port(process, folder))
        with socket.create_connection(address, PATIENCE_S) as connection, connection.makefile("rwb") as stream:
            yield Firefox(Marionette(stream))
    finally:
        process.kill()  # its profile is thrown away, so it has nothing to save
        process.wait()


# ---- WebKit, through WebKitGTK's WebDriver
#
# It is Safari's engine. Here it has one size, and runs none of a page's own scripts.


class WebKit(WebDriverInput):
    def __init__(self, port):
        self.address = f"http://127.0.0.1:{port}/session"
        options = {"args": ["--automation", "--enable-javascript-markup=false"]}
        session = self.send("", capabilities={"alwaysMatch": {"webkitgtk:browserOptions": options}})
        self.address += f"/{session['sessionId']}"

    def send(self, command, **parameters):
        without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with without_proxy.open(self.address + command, json.dumps(parameters).encode(), PATIENCE_S) as reply:
            return json.load(reply)["value"]

    def open(self, path):
        self.send("/url", url=path.as_uri())

    def evaluate(self, function, *arguments):
        return self.send("/execute/sync", script=f"return ({function})(...arguments)", args=arguments)

    def perform(self, actions):
        self.send("/actions", actions=actions)


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def webkit(program, folder):
    """A running WebKit on a virtual screen. Its home is `folder`."""
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        _, port = reserved.getsockname()
    command = ["xvfb-run", "--auto-servernum", program, f"--port={port}"]
    environment = {"PATH": os.environ["PATH"], "HOME": str(folder), "TMPDIR": str(folder)}
    with (folder / "output.txt").open("w") as output:
        process = subprocess.Popen(command, env=environment, stdout=output, stderr=output, start_new_session=True)
    try:
        deadline = time.monotonic() + PATIENCE_S
        while process.poll() is None and not is_listening(port) and time.monotonic() < deadline:
            time.sleep(0.05)
        yield WebKit(port)
    finally:
        os.killpg(process.pid, signal.SIGTERM)
        process.wait()
