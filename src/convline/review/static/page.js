// The review page. It shows the open items of one queue, singly or in a grid, and saves each
// decision at once. server.py defines the API. A label is text: a class name or, in a multi-label
// project, class names joined by ";", with "?" before any that is unknown.

const QUEUE_TITLES = { suspects: "Suspects", conflicts: "Conflicts", unlabelled: "Unlabelled" };
const EMPTY_QUEUE_MESSAGES = {
  suspects: "No suspect label is waiting.",
  conflicts: "No image with conflicting labels is waiting.",
  unlabelled: "No unlabelled image is waiting. The setting data.unlabelled names a directory of them.",
};
const ACTIONS_BY_KEY = {
  a: "accept", k: "keep", c: "choose", d: "drop", u: "undo", g: "view", arrowright: "skip", arrowleft: "back",
};
const DIGIT_KEYS = "1234567890";
const GRID_PAGE_SIZE = 40;
const SINGLE_PAGE_SIZE = 3;  // the item that is shown, and those whose images are prefetched
const MAX_PICKER_OPTIONS = 200;

// State

let project;  // the response of api/project
let classes = [];
let openCounts = {};  // the number of undecided items, by queue name
let items = [];  // the open items of `queue`, from `offset` on
let queue = "";
let offset = 0;  // the number of open items that were skipped
let isGrid = false;
let draftLabel = "";  // what Accept saves: the suggestion, with any multi-label edits
const chosenClasses = new Set();  // with more classes than digits, the first chosen get the digits
const undoStack = [];  // for each decision in this tab, its saved rows and the view before it
const pendingActions = [];

// Helpers

const getElement = (id) => document.getElementById(id);
const appendElement = (parent, tag, properties) => parent.appendChild(Object.assign(document.createElement(tag), properties));
const getImageUrl = (digest, side) => `images/${digest}?side=${side}`;
const splitLabel = (label) => (project.isMultiLabel ? label.split(";").filter(Boolean) : [label]);
const formatLabel = (label) => splitLabel(label).join(", ") || "none of the labels";
const getExampleDigests = (name) => (Object.hasOwn(project.exampleDigests, name) ? project.exampleDigests[name] : []);
const getCheckedBoxes = () => [...getElement("grid").querySelectorAll(":checked")];

/** Remove the children of the element `id`, and return it. */
function clearElement(id) {
  const element = getElement(id);
  element.replaceChildren();
  return element;
}

function showStatus(textContent, isError = false) {
  Object.assign(getElement("status"), { textContent, className: isError ? "error" : "" });
}

/** Describe saved rows of corrections.csv, for the status line. */
function describeRows(rows) {
  if (rows.length !== 1) return rows.length ? `${rows.length} images` : "nothing";
  const [{ path, label, action }] = rows;
  return `${path.split("/").pop()} as ${action === "drop" ? "dropped" : formatLabel(label)}`;
}

// Requests

/** GET `api/path`, or POST `body` to it, and return the parsed response. Throw an error to show. */
async function requestJson(path, body) {
  const options = body && { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(`api/${path}`, options).catch(() => {
    throw new Error("The server does not respond. Start convline review again and open its new URL; saved decisions are safe.");
  });
  const content = await response.json().catch(() => null);
  if (!response.ok) throw new Error(typeof content?.detail === "string" ? content.detail : `The server returned status ${response.status}.`);
  return content;
}

/**
 * Run `action` after the pending ones, so that fast typing loses no key press.
 * A failure discards the pending actions, since they were meant for later items.
 */
async function enqueueAction(action) {
  if (pendingActions.push(action) > 1) return;
  document.querySelector("main").ariaBusy = "true";
  try {
    for (; pendingActions.length; pendingActions.shift()) await pendingActions[0]();
  } catch (error) {
    pendingActions.length = 0;
    showStatus(error.message, true);
  }
  document.querySelector("main").ariaBusy = "false";
}

/** Fetch and render the items at the current `queue` and `offset`. */
async function loadItems() {
  const limit = isGrid ? GRID_PAGE_SIZE : SINGLE_PAGE_SIZE;
  ({ openCounts, classes, items } = await requestJson(`items?queue=${queue}&offset=${offset}&limit=${limit}`));
  offset = Math.min(offset, openCounts[queue] ?? 0);
  draftLabel = items[0]?.suggested;
  renderPage();
  document.querySelector("main").scrollTop = 0;
}

/** Save `labels` by digest, where null drops an image, then skip `skipCount` undecided items. */
async function saveDecisions(labels, skipCount = 0) {
  const rows = await requestJson("decide", labels).catch((error) => { throw new Error(`Not saved. ${error.message}`); });
  if (rows.length) undoStack.push({ rows, queue, offset, isGrid });
  const savedDigests = new Set(rows.map((row) => row.digest));
  const staleCount = Object.keys(labels).filter((digest) => !savedDigests.has(digest)).length;
  const staleNote = staleCount ? ` ${staleCount} had been decided elsewhere, and stayed so.` : "";
  showStatus(`Saved ${describeRows(rows)}.${staleNote}`, staleCount > 0);
  offset += skipCount;
  await loadItems();
}

// Actions

const saveCurrentLabel = (label) => saveDecisions({ [items[0].digest]: label });

/** Save class `name` for the current item or, in a multi-label project, toggle it in the draft. */
async function chooseClass(name) {
  if (isGrid || !items.length) return;
  chosenClasses.add(name);
  if (!project.isMultiLabel) return saveCurrentLabel(name);
  const names = splitLabel(draftLabel).filter((other) => other !== name && other !== `?${name}`);
  if (!splitLabel(draftLabel).includes(name)) names.push(name);
  draftLabel = names.join(";");
  renderPage();
}

/** Show a queue from `newOffset` on. Conflicts have no grid view. */
async function showQueue(newQueue, asGrid, newOffset = 0) {
  queue = newQueue;
  isGrid = asGrid && newQueue !== "conflicts";
  offset = newOffset;
  await loadItems();
}

/** The handlers of the buttons, by element id. */
const ACTIONS = {
  accept() {
    if (!isGrid) return saveCurrentLabel(draftLabel);
    const labels = getCheckedBoxes().map((box) => [box.name, box.value]);
    return saveDecisions(Object.fromEntries(labels), items.length - labels.length);
  },
  keep: () => saveCurrentLabel(items[0].label),
  drop: () => saveCurrentLabel(null),
  skip: () => showQueue(queue, isGrid, offset + (isGrid ? items.length : 1)),
  back: () => showQueue(queue, isGrid, Math.max(0, offset - (isGrid ? GRID_PAGE_SIZE : 1))),
  view: () => showQueue(queue, !isGrid, offset),
  choose() {
    getElement("search").value = "";
    renderPickerOptions();
    getElement("picker").showModal();
  },
  async undo() {
    const decision = undoStack.at(-1);
    await requestJson("undo", decision.rows);
    undoStack.pop();
    showStatus(`Undid ${describeRows(decision.rows)}.`);
    await showQueue(decision.queue, decision.isGrid, decision.offset);
  },
};

/** Enqueue the action of button `id`. It is skipped if the button is disabled by then. */
const pressButton = (id) => enqueueAction(() => getElement(id).disabled || ACTIONS[id]());

// Rendering

function renderPage() {
  const [item] = items;
  const isSingle = !isGrid && item !== undefined;
  const tabs = clearElement("queues");
  for (const [name, title] of Object.entries(QUEUE_TITLES)) {
    const textContent = `${title} ${openCounts[name].toLocaleString("en")}`;
    appendElement(tabs, "button", { textContent, ariaPressed: name === queue, onclick: () => enqueueAction(() => showQueue(name, isGrid)) });
  }
  getElement("view").firstChild.textContent = isGrid ? "Single" : "Grid";
  getElement("single").hidden = !isSingle;
  getElement("grid").hidden = !(isGrid && item);
  getElement("empty").hidden = Boolean(item);
  getElement("empty").textContent = openCounts[queue]
    ? `You skipped the ${openCounts[queue]} left here. Back shows them again.`
    : EMPTY_QUEUE_MESSAGES[queue] + (undoStack.length ? " Run dvc repro to train with your decisions, then reload this page." : "");
  const isEnabled = {
    accept: item, skip: item, back: offset, undo: undoStack.length, view: queue !== "conflicts",
    keep: isSingle && item.label !== null, choose: isSingle, drop: isSingle,
  };
  for (const id in ACTIONS) getElement(id).disabled = !isEnabled[id];
  renderGrid(isGrid ? items : []);
  if (isSingle) renderItem(item);
}

/** Append a large image with element id `id`, which links to its full size. */
function renderImage(id, digest) {
  const link = appendElement(getElement("images"), "a", { href: getImageUrl(digest, 8192), target: "_blank", title: "Open at full size" });
  const image = appendElement(link, "img", { id, src: getImageUrl(digest, 1280) });
  image.onload = () => image.classList.toggle("pixelated", image.naturalWidth <= 64);
  image.onerror = () => (image.alt = "This image is missing, or has changed since the last run.");
}

/** Render the single view of an item. */
function renderItem({ digest, files, label, suggested, confidence, inTest, isOod, nearDuplicate, votes }) {
  // Create new elements, since a reused one shows the previous image until the next has loaded.
  if (getElement("images").dataset.digest !== digest) {
    clearElement("images").dataset.digest = digest;
    renderImage("image", digest);
    if (nearDuplicate) renderImage("near-duplicate", nearDuplicate.digest);
  }
  for (const next of items.slice(1)) new Image().src = getImageUrl(next.digest, 1280);  // prefetch
  const listedFiles = nearDuplicate ? [...files, nearDuplicate] : files;
  getElement("files").textContent = listedFiles
    .map((file) => (listedFiles.length > 1 ? `${file.path}: ${formatLabel(file.label)}` : file.path))
    .join("\n");

  getElement("current").hidden = label === null;
  if (label !== null) renderLabelPanel("current", "Current label", label, draftLabel);
  let caption = confidence === null ? "Suggestion" : `Suggestion, ${Math.round(100 * confidence)}% likely`;
  if (queue === "conflicts") caption = nearDuplicate ? "The label of the image on the right" : "The label of a duplicate";
  if (votes) caption = "An annotator's label";
  renderLabelPanel("suggested", draftLabel === suggested ? caption : "Your choice", draftLabel, label ?? "");
  getElement("hint").textContent = [
    nearDuplicate && "These two are near duplicates. Decide the one on the left, and keep its label if they really differ.",
    files.length > 1 && "These files have the same pixels, and all get the label that you choose.",
    votes && `The annotators disagree (${votes}).${label === null ? " The image is not used until you decide." : ""}`,
    inTest && "This is a test image, so the report will count a change.",
    isOod && "This image is out of distribution: unlike the training images. It may be one to drop, or a new class.",
    project.isMultiLabel && "Switch labels on and off, then accept.",
  ].filter(Boolean).join(" ");

  const shortcuts = clearElement("shortcuts");
  for (const [digit, name] of getClassesByDigit()) {
    const ariaPressed = project.isMultiLabel ? splitLabel(draftLabel).includes(name) : null;
    const button = appendElement(shortcuts, "button", { textContent: `${name} `, ariaPressed, onclick: () => enqueueAction(() => chooseClass(name)) });
    appendElement(button, "kbd", { textContent: digit });
  }
}

/** Return a Map from digit key to class name. Classes that are named by digits get those digits. */
function getClassesByDigit() {
  const areDigits = classes.every((name) => /^\d$/.test(name));
  const names = classes.length <= DIGIT_KEYS.length ? classes : [...chosenClasses].slice(0, DIGIT_KEYS.length);
  return new Map(names.map((name, index) => [areDigits ? name : DIGIT_KEYS[index], name]));
}

/** Render `label` in panel `id`, with examples of its classes, preferably those not in `otherLabel`. */
function renderLabelPanel(id, caption, label, otherLabel) {
  const panel = clearElement(id);
  appendElement(panel, "small", { textContent: caption });
  appendElement(panel, "h2", { textContent: formatLabel(label) });
  const names = splitLabel(label).filter((name) => getExampleDigests(name).length);
  const differingNames = names.filter((name) => !splitLabel(otherLabel).includes(name));
  for (const name of (differingNames.length ? differingNames : names).slice(0, 3)) {
    if (project.isMultiLabel) appendElement(panel, "small", { textContent: `Examples of ${name}` });
    const strip = appendElement(panel, "div", { className: "strip" });
    for (const digest of getExampleDigests(name)) appendElement(strip, "img", { src: getImageUrl(digest, 256), alt: `An example of ${name}` });
  }
}

/** Render a checkbox tile for each item, sorted by suggestion so that a wrong one stands out. */
function renderGrid(gridItems) {
  const grid = clearElement("grid");
  for (const { digest, files, label, suggested, isOod } of gridItems.toSorted((a, b) => a.suggested.localeCompare(b.suggested))) {
    const tile = appendElement(grid, "label", { className: "tile", title: files[0].path });
    appendElement(tile, "input", { type: "checkbox", checked: !isOod, name: digest, value: suggested });
    appendElement(tile, "img", { src: getImageUrl(digest, 320), alt: "" });
    appendElement(tile, "b", { textContent: formatLabel(suggested) });
    if (isOod) appendElement(tile, "small", { textContent: "out of distribution" });
    if (label !== null) appendElement(tile, "small", { textContent: `now ${formatLabel(label)}` });
  }
  updateAcceptButton();
}

function updateAcceptButton() {
  getElement("accept").firstChild.textContent = isGrid ? `Accept ${getCheckedBoxes().length}` : "Accept";
}

/** List the classes that contain the search text, exact and prefix matches first, then a new class. */
function renderPickerOptions() {
  const searchText = getElement("search").value.trim();
  const query = searchText.toLowerCase();
  const scoreMatch = (name) => (name.toLowerCase() === query) + name.toLowerCase().startsWith(query);
  const matches = classes.filter((name) => name.toLowerCase().includes(query)).sort((a, b) => scoreMatch(b) - scoreMatch(a));
  const list = clearElement("options");
  const appendOption = (name, text) => {
    const button = appendElement(list, "button");
    button.onclick = () => {
      getElement("picker").close();
      enqueueAction(() => chooseClass(name));
    };
    for (const digest of getExampleDigests(name).slice(0, 1)) appendElement(button, "img", { src: getImageUrl(digest, 256), alt: "", loading: "lazy" });
    button.append(text);
  };
  for (const name of matches.slice(0, MAX_PICKER_OPTIONS)) {
    appendOption(name, project.isMultiLabel && splitLabel(draftLabel).includes(name) ? `✓ ${name}` : name);
  }
  if (searchText && matches[0]?.toLowerCase() !== query) appendOption(searchText, `New class “${searchText}”`);
  if (list.firstChild) list.firstChild.ariaSelected = "true";
}

// Event handlers and start-up

for (const id in ACTIONS) getElement(id).onclick = () => pressButton(id);
getElement("grid").onchange = updateAcceptButton;
getElement("search").oninput = renderPickerOptions;
getElement("picker").onclick = ({ target }) => target === getElement("picker") && target.close();

getElement("search").onkeydown = (event) => {
  const selected = getElement("options").querySelector("[aria-selected=true]");
  const next = { ArrowDown: selected?.nextSibling, ArrowUp: selected?.previousSibling }[event.key];
  if (event.isComposing || !(next || event.key === "Enter")) return;
  event.preventDefault();
  if (!next) return selected?.click();
  [selected.ariaSelected, next.ariaSelected] = ["false", "true"];
  next.scrollIntoView({ block: "nearest" });
};

document.onkeydown = (event) => {
  if (getElement("picker").open || event.repeat || event.ctrlKey || event.metaKey || event.altKey) return;
  const buttonId = ACTIONS_BY_KEY[event.key.toLowerCase()];
  const className = getClassesByDigit().get(event.key);
  if (buttonId === undefined && className === undefined) return;
  event.preventDefault();
  // The picker opens without waiting in the queue, since the next keys spell a class name.
  if (buttonId === "choose" && !getElement(buttonId).disabled) ACTIONS.choose();
  else if (buttonId) pressButton(buttonId);
  else enqueueAction(() => chooseClass(className));
};

enqueueAction(async () => {
  project = await requestJson("project");
  // A restarted server has a new token. Its first tab passes that to the tabs that are still open.
  const tokenChannel = new BroadcastChannel(project.name);
  tokenChannel.onmessage = ({ data }) => history.replaceState(null, "", data);
  tokenChannel.postMessage(location.pathname);
  document.title = `${project.name}: convline review`;
  getElement("name").textContent = project.name;
  const { openCounts: counts } = await requestJson("items");
  await showQueue(Object.keys(QUEUE_TITLES).find((name) => counts[name]) ?? "suspects", false);
});
