"use strict";
// Cards come from the server as HTML, in which all of a user's text is escaped. A change shows once it is on disk.

const byId = id => document.getElementById(id);
const [main, large, editor, replacer] = ["main", "#large", "#editor", "#replacer"].map(name => document.querySelector(name));
let cards = [], current = 0, total = 0, pages = 1, readOnly = false, unsaved = 0;
let requests = Promise.resolve(), latestLoad = 0, typing;
let like = "";  // the id of the card that the others are ordered by
let loaded = null;  // the filter that the cards on the page came from

const picture = (card, size) => `picture/${size}/${card.id}`;
const selected = () => cards.filter(card => card.box.checked);
const targets = () => (selected().length && !large.open ? selected() : cards.slice(current, current + 1));
const counted = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

function tell(text, isProblem = false) {
  for (const output of [byId("status"), byId("large-status")]) {
    output.value = text;
    output.classList.toggle("problem", isProblem);
  }
}

// Requests go one at a time, so that changes are stored in the order in which they were made.
function ask(path, body) {
  const answer = requests.then(async () => {
    const options = {method: "POST", headers: {"Content-Type": "application/json"}, body: JSON.stringify(body)};
    const response = await fetch(path, options).catch(() => { throw new Error("mmtool review is no longer running."); });
    const result = await response.json().catch(() => ({error: `The server answered ${response.status}.`}));
    if (!response.ok) throw new Error(result.error);
    readOnly = result.readOnly;
    byId("read-only").hidden = !readOnly;
    document.querySelectorAll(".writes").forEach(button => { button.disabled = readOnly; });
    byId("undo").disabled = readOnly || !result.canUndo;
    return result;
  });
  requests = answer.catch(() => {});
  return answer;
}

function newCard(described) {
  const element = document.createElement("article"), body = document.createElement("div");
  const box = Object.assign(document.createElement("input"), {type: "checkbox", ariaLabel: "Select"});
  const image = Object.assign(document.createElement("img"), {alt: "", loading: "lazy", src: picture(described, "small")});
  const card = {element, body, box};
  element.append(image, box, body);
  element.addEventListener("click", ({target}) => {
    moveTo(cards.indexOf(card));
    if (target === image) openLarge();
  });
  body.addEventListener("dblclick", openEditor);
  return update(card, described);
}

function update(card, described) {
  Object.assign(card, described);
  card.body.innerHTML = card.html;
  card.element.className = card.states.join(" ");
  return card;
}

async function load(page = 1, place = 0) {
  const number = ++latestLoad, filter = {like};
  for (const id of ["words", "search", "where", "state", "order"]) filter[id] = byId(id).value;
  byId("like").ariaPressed = Boolean(like);
  if (filter.search || like) tell("Searching...");
  try {
    const result = await ask("cards", {...filter, page});
    if (number !== latestLoad) return;
    ({total, pages} = result);
    loaded = filter;
    cards = result.cards.map(newCard);
    main.replaceChildren(...cards.map(card => card.element));
    byId("page").value = result.page;
    byId("pages").textContent = pages;
    byId("previous").disabled = result.page === 1;
    byId("next").disabled = result.page === pages;
    tell("");
    moveTo(place < 0 ? cards.length - 1 : place);
  } catch (error) {
    tell(error.message, true);
  }
}

function turn(step) {
  const page = byId("page").valueAsNumber + step;
  if (page >= 1 && page <= pages) load(page, large.open && step < 0 ? -1 : 0);
}

function moveTo(index, scrolls = true) {
  current = Math.max(0, Math.min(index, cards.length - 1));
  cards.forEach((card, place) => card.element.classList.toggle("current", place === current));
  byId("count").textContent = counted(total, "item") + (selected().length ? `, ${selected().length} selected` : "");
  const card = cards[current];
  if (card && scrolls) card.element.scrollIntoView({block: "nearest"});
  if (card && large.open) {
    large.querySelector("img").src = picture(card, "large");
    Object.assign(byId("details"), {innerHTML: card.html, className: card.states.join(" ")});
  }
}

function step(distance, extends_) {
  if (large.open && !cards[current + distance]) return turn(Math.sign(distance));
  const from = current;
  moveTo(current + distance);
  if (extends_) cards.slice(Math.min(from, current), Math.max(from, current) + 1).forEach(card => { card.box.checked = true; });
  moveTo(current);
}

function select(chosen, isSelected) {
  chosen.forEach(card => { card.box.checked = isSelected; });
  moveTo(current, false);
}

// Returns whether the change was stored.
async function change(path, body) {
  unsaved++;
  tell("Saving...");
  try {
    const result = await ask(path, {...body, shown: cards.map(card => card.id)});
    for (const described of result.cards) cards.filter(card => card.id === described.id).forEach(card => update(card, described));
    moveTo(current, false);
    if (unsaved === 1) tell(result.changed ? `Saved: ${counted(result.changed, "row")} ${path === "undo" ? "changed back" : "changed"}.` : "Nothing changed.");
    return true;
  } catch (error) {
    tell(`Not saved: ${error.message}`, true);
    return false;
  } finally {
    unsaved--;
  }
}

function mark(action) {
  if (!cards.length) return;
  const isSingle = large.open || !selected().length;
  change(`change/${action}`, {ids: targets().map(card => card.id)});
  if (isSingle && action === "reject") step(1);
}

function openLarge() {
  if (cards.length) large.showModal();
  moveTo(current);
}

function openEditor() {
  const chosen = targets(), answers = chosen[0]?.answers.filter(answer => answer.caption !== null) ?? [];
  if (readOnly) return;
  if (!answers.length) return tell("A failed item has no caption to edit.", true);
  editor.ids = chosen.map(card => card.id);
  byId("editor-title").textContent =
    chosen.length > 1 ? `One caption for ${counted(chosen.length, "item")}` : chosen[0].body.querySelector("h2").textContent;
  editor.querySelector("img").src = picture(chosen[0], "large");
  byId("texts").replaceChildren(...answers.flatMap(({prompt, caption}) => {
    const text = Object.assign(document.createElement("textarea"), {defaultValue: caption, dir: "auto", ariaLabel: prompt, prompt});
    return [Object.assign(document.createElement("h3"), {textContent: prompt}), text];
  }));
  editor.showModal();
  const first = editor.querySelector("textarea");
  first.focus();
  first.selectionStart = first.value.length;
}

// If a text is not stored, the editor opens again with it.
async function save() {
  const texts = [...editor.querySelectorAll("textarea")], {ids} = editor, form = [...byId("texts").children];
  const title = byId("editor-title").textContent, image = editor.querySelector("img").src;
  editor.close();
  for (const text of texts.filter(one => one.value !== one.defaultValue || (ids.length > 1 && texts.length === 1))) {
    if (await change("change/set", {ids, text: text.value, prompt: texts.length > 1 ? text.prompt : null}) || editor.open) continue;
    Object.assign(editor, {ids}).querySelector("img").src = image;
    byId("editor-title").textContent = title;
    byId("texts").replaceChildren(...form);
    editor.showModal();
    return;
  }
}

function openReplacer() {
  if (readOnly) return;
  byId("replacer-title").textContent =
    selected().length ? `In ${counted(selected().length, "selected item")}` : `In all ${counted(total, "matching item")}`;
  replacer.showModal();
  byId("old").select();
}

function replaceAll() {
  replacer.close();
  const scope = selected().length ? {ids: selected().map(card => card.id)} : {filter: loaded};
  change("change/replace", {...scope, old: byId("old").value, new: byId("new").value});
}

// On the card that is the example already, it goes back to the usual order.
function moreLikeThis() {
  if (byId("like").hidden || !cards.length) return;
  like = like === cards[current].id ? "" : cards[current].id;
  byId("search").value = "";
  load();
}

const columns = () => (large.open ? 1 : getComputedStyle(main).gridTemplateColumns.split(" ").length);
const undo = () => change("undo", {});
const selectPage = () => select(cards, selected().length < cards.length);
const KEYS = {
  arrowright: event => step(1, event.shiftKey),
  arrowleft: event => step(-1, event.shiftKey),
  arrowdown: event => step(columns(), event.shiftKey),
  arrowup: event => step(-columns(), event.shiftKey),
  " ": () => select(cards.slice(current, current + 1), !cards[current]?.box.checked),
  enter: () => (large.open ? large.close() : openLarge()),
  escape: () => (large.open ? large.close() : select(cards, false)),
  a: selectPage,
  e: openEditor,
  x: () => mark("reject"),
  delete: () => mark("reject"),
  r: () => mark("restore"),
  f: openReplacer,
  u: undo,
  m: moreLikeThis,
  s: () => byId("search").select(),
  "/": () => byId("words").select(),
  "[": () => turn(-1),
  "]": () => turn(1),
};

addEventListener("keydown", event => {
  const key = event.key.toLowerCase(), isEnter = key === "enter" && !event.shiftKey && !event.isComposing;
  const isTyping = event.target.matches("textarea, select, input:not([type=checkbox])");
  let handle = null;
  if (editor.open || replacer.open) handle = isEnter && isTyping ? (editor.open ? save : replaceAll) : null;
  else if (isTyping) handle = isEnter || key === "escape" ? () => event.target.blur() : null;
  else if (event.ctrlKey || event.metaKey || event.altKey) handle = key === "z" ? undo : null;
  else if (!(event.target.matches("button:focus-visible") && !large.open && (isEnter || key === " "))) handle = KEYS[key];
  if (handle) {
    event.preventDefault();
    handle(event);
  }
});
addEventListener("beforeunload", event => { if (unsaved) event.preventDefault(); });

const BUTTONS = {
  "select-all": selectPage, edit: openEditor, reject: KEYS.x, restore: KEYS.r, replace: openReplacer, undo,
  like: moreLikeThis,
  previous: KEYS["["], next: KEYS["]"], save, cancel: () => editor.close(),
  "replace-all": replaceAll, "replace-cancel": () => replacer.close(),
  "large-previous": () => step(-1), "large-next": () => step(1), "large-close": () => large.close(),
  "large-edit": openEditor, "large-reject": KEYS.x, "large-restore": KEYS.r,
};
for (const [id, press] of Object.entries(BUTTONS)) {
  byId(id).addEventListener("click", ({currentTarget, detail}) => {
    if (detail) currentTarget.blur();  // after a mouse's click, the keys go on working on the cards
    press();
  });
}
byId("words").addEventListener("input", () => {
  clearTimeout(typing);
  typing = setTimeout(load, 200);
});
for (const id of ["search", "where", "state", "order"]) {
  byId(id).addEventListener("change", ({target}) => {
    if (id === "search" || id === "order") like = "";
    if (id === "order") byId("search").value = "";
    target.blur();
    load();
  });
}
byId("page").addEventListener("change", () => load(byId("page").valueAsNumber || 1));
setInterval(() => { if (readOnly) ask("cards", {...loaded, page: 1}).catch(() => {}); }, 5000);  // until the run ends
load();
