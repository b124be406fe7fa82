const NARROW = 480; // pixels
const figures = JSON.parse(document.getElementById("figures").textContent);
const picker = document.getElementById("policy");
const dark = matchMedia("screen and (prefers-color-scheme: dark)");
const charts = document.querySelectorAll("[data-figure]");
const drawnFor = new Map();

const element = (tag, properties) => Object.assign(document.createElement(tag), properties);

// Run apart from the page's own text, Plotly stays compiled when a tab loads a new report from the same address.
document.head.append(element("script", { textContent: document.getElementById("plotly").textContent }));

// Plotly does not know CSS variables. Only colours are looked up, so a name that looks like a variable stays as it is.
function inTheme(figure) {
  const style = getComputedStyle(document.documentElement);
  const colour = (value) => value.replace(/^var\((--\w+)\)$/, (_, name) => style.getPropertyValue(name));
  return JSON.parse(JSON.stringify(figure), (key, value) => {
    if (key === "colorscale") return value.map(([at, each]) => [at, colour(each)]);
    return key.endsWith("color") && typeof value === "string" ? colour(value) : value;
  });
}

// Plotly's own legend and title neither wrap nor take the keyboard.
function addLabels(chart) {
  const { data, layout, legend, x_title } = figures[chart.dataset.figure];
  const buttons = legend.map(({ name, colour, mark }, index) => {
    const button = element("button", { textContent: name, ariaPressed: "true" });
    button.dataset.mark = mark;
    button.style.setProperty("--mark", colour);
    button.addEventListener("click", () => {
      data[index].visible = data[index].visible === false;
      button.ariaPressed = data[index].visible;
      draw(chart);
    });
    return button;
  });
  const group = element("div", { className: "legend", role: "group", ariaLabel: `Show in: ${chart.ariaLabel}` });
  group.append(...buttons);
  if (buttons.length) chart.before(group);
  if (x_title) chart.after(element("p", { className: "axis-title", textContent: x_title }));
  chart.style.height = `${layout.height}px`;
}

function draw(chart) {
  const { data, layout, narrow_x } = inTheme(figures[chart.dataset.figure]);
  if (chart.clientWidth < NARROW) Object.assign(layout.xaxis, narrow_x);
  // A finger scrolls the page. Only a mouse drags to zoom.
  const dragmode = matchMedia("(any-pointer: coarse)").matches ? false : "zoom";
  Plotly.react(chart, data, { ...layout, dragmode, width: chart.clientWidth }, { displayModeBar: false });
}

function update() {
  for (const panel of document.querySelectorAll("[data-policy]")) {
    panel.hidden = picker !== null && panel.dataset.policy !== picker.value;
  }
  // A hidden chart has no width to be drawn at, so each waits until it is shown.
  for (const chart of charts) {
    const conditions = `${chart.clientWidth} ${dark.matches}`;
    if (chart.clientWidth && drawnFor.get(chart) !== conditions) {
      drawnFor.set(chart, conditions);
      draw(chart);
    }
  }
  for (const table of document.querySelectorAll(".scroll")) {
    if (table.scrollWidth > table.clientWidth) table.tabIndex = 0;
    else table.removeAttribute("tabindex");
  }
}

// A browser restores a form after Back without telling the page, so the page keeps the choice itself.
if (picker) {
  picker.value = history.state?.policy ?? picker.value;
  if (picker.selectedIndex < 0) picker.selectedIndex = 0;
  picker.addEventListener("change", () => {
    history.replaceState({ policy: picker.value }, "");
    update();
  });
}
addEventListener("resize", update);
dark.addEventListener("change", update);
charts.forEach(addLabels);
update();
