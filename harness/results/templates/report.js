// Filters the list of cases, and adds a Copy button to each command. The page reads without it.
const buttons = [...document.querySelectorAll("#filters [data-cases]")];
const search = document.getElementById("search");
const cases = [...document.querySelectorAll(".case")];

function filter() {
  // A case must have one of the chosen values in each row.
  const chosen = new Map();
  for (const button of buttons.filter((button) => button.ariaPressed === "true")) {
    const anchors = chosen.get(button.parentNode) ?? [];
    chosen.set(button.parentNode, anchors.concat(button.dataset.cases.split(" ")));
  }
  const rows = [...chosen.values()].map((anchors) => new Set(anchors));
  const words = search.value.toLowerCase().split(/\s+/);
  for (const item of cases) {
    const id = item.querySelector(".id").textContent.toLowerCase();
    const anchor = item.lastElementChild.id;
    item.hidden = !(rows.every((row) => row.has(anchor)) && words.every((word) => id.includes(word)));
  }
  const shown = cases.filter((item) => !item.hidden).length;
  document.getElementById("shown").textContent = `${shown} of ${cases.length} shown`;
}

function showAll() {
  for (const button of buttons) button.ariaPressed = "false";
  search.value = "";
  filter();
}

for (const button of buttons) {
  button.disabled = false;
  button.addEventListener("click", () => {
    button.ariaPressed = String(button.ariaPressed !== "true");
    filter();
  });
}
search.addEventListener("input", filter);
document.getElementById("show-all").addEventListener("click", showAll);
document.getElementById("finder").hidden = false;
showAll();

// A link to a case opens it, even if the filter hides it.
function openCase(hash) {
  const item = document.getElementById(hash.slice(1))?.closest(".case");
  if (item?.hidden) showAll();
  if (item) item.open = true;
}
document.addEventListener("click", (event) => openCase(event.target.closest("a")?.hash || "#none"));
openCase(location.hash || "#none");

for (const command of navigator.clipboard ? document.querySelectorAll(".command") : []) {
  const button = document.createElement("button");
  button.textContent = "Copy";
  button.addEventListener("click", async () => {
    await navigator.clipboard.writeText(command.textContent);
    button.textContent = "Copied";
  });
  command.after(button);
}
