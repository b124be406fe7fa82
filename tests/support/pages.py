"""What every page of a report must do: be read on a desktop and a phone, in light and dark, and by keyboard."""

from support.axe import serious_findings

DESKTOP, PHONE = 1200, 360

_CUT_OFF = """() => {
  const box = (each) => each.getBoundingClientRect();
  const outside = (label, frame) => label.width > 0 && (
    label.left < frame.left - 1 || label.right > frame.right + 1 ||
    label.top < frame.top - 2 || label.bottom > frame.bottom + 2);
  const labels = [...document.querySelectorAll("main svg text")];
  const cut = labels.filter((text) => outside(box(text), text.closest(".box")
    ? box(text.parentNode.querySelector("rect")) : box(text.closest("svg"))));
  const wide = document.documentElement.scrollWidth > document.documentElement.clientWidth;
  return [...cut.map((text) => text.textContent), ...(wide ? ["the page itself"] : [])];
}"""
_DRAWN = """(background) => [...document.querySelectorAll("[data-figure]")].every((chart) => {
  const picture = chart.querySelector(".main-svg");
  return !chart.clientWidth || (picture.clientWidth === chart.clientWidth && picture.style.background === background
    && chart.querySelector(".trace path, .hm image"));
})"""
_CONTROLS = """() => [...document.querySelectorAll("main button, main select, .scroll")].filter(
  (each) => each.clientWidth && (!each.matches(".scroll") || each.scrollWidth > each.clientWidth))"""
_BACKGROUNDS = {"light": "rgb(255, 255, 255)", "dark": "rgb(21, 24, 28)"}


def show(page, width, theme):
    """Returns once every chart has been drawn, with something in it, at that width and in that theme."""
    page.set_viewport_size({"width": width, "height": 900})
    page.emulate_media(color_scheme=theme)
    page.wait_for_function(_DRAWN, arg=_BACKGROUNDS[theme], polling=100)
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == _BACKGROUNDS[theme]


def assert_usable(page):
    """In all four views, of which the first is the one that the page was opened in.

    A theme changes only colours, so the rules of axe other than contrast are checked once for each width.
    """
    assert page.evaluate("document.querySelector('main').firstElementChild.tagName") == "H1"
    for width, theme in ((DESKTOP, "light"), (DESKTOP, "dark"), (PHONE, "light"), (PHONE, "dark")):
        show(page, width, theme)
        assert page.evaluate(_CUT_OFF) == [], (width, theme)
        assert serious_findings(page, None if theme == "light" else ["color-contrast"]) == [], (width, theme)
    _assert_reached_by_tab(page)


def _assert_reached_by_tab(page):
    page.evaluate("""() => {
      window.reached = [];
      addEventListener("focusin", ({ target }) => {
        if (getComputedStyle(target).outlineStyle !== "none") reached.push(target);
      });
    }""")
    for _ in range(page.evaluate(f"({_CONTROLS})().length")):
        page.keyboard.press("Tab")
    assert page.evaluate(f"({_CONTROLS})().filter((each) => !reached.includes(each)).length") == 0
