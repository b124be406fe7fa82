"""Accessibility checks by axe-core, for any page that Playwright has open."""

from axe_playwright_python.base import AXE_SCRIPT

# A chart is one labelled image. Axe spends long on Plotly's drawing inside it, and can judge none of its text.
_SERIOUS = """async (options) => (await axe.run({ exclude: [".main-svg"] }, options)).violations
  .filter((rule) => ["serious", "critical"].includes(rule.impact))
  .flatMap((rule) => rule.nodes.map((node) => `${rule.id} at ${node.target}: ${node.failureSummary}`))"""


def serious_findings(page, only=None):
    """A sentence for each serious or critical finding. `only` lists rules: a theme can change only color-contrast."""
    if not page.evaluate("'axe' in window"):
        page.evaluate(AXE_SCRIPT)
    # To preload, axe would fetch the page's style sheets again.
    options = {"resultTypes": ["violations"], "preload": False}
    return page.evaluate(_SERIOUS, options | ({"runOnly": only} if only else {}))
