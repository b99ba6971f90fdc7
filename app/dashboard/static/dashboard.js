// The server draws every page. This asks for a page again, and patches the parts marked data-live.

const byId = (id) => document.getElementById(id);
const parse = (html) => new DOMParser().parseFromString(html, "text/html");

// Changes only what differs, so that focus, selection, ticks and open details survive.
function patch(node, fresh) {
  if (node.nodeType !== Node.ELEMENT_NODE) {
    if (node.data !== fresh.data) node.data = fresh.data;
    return;
  }
  for (const name of new Set([...node.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === node.getAttribute(name)) continue;
    if (value === null) node.removeAttribute(name);
    else node.setAttribute(name, value);
  }
  if (node.id === "log") return appendLog(node, fresh);
  const wanted = [...fresh.childNodes];
  const ids = new Set(wanted.map((child) => child.id));
  for (const child of [...node.children]) if (child.id && !ids.has(child.id)) child.remove();
  let next = node.firstChild;
  for (const child of wanted) {
    const kept = child.id ? [...node.children].find((old) => old.id === child.id) : !next?.id && next;
    const same = kept?.nodeName === child.nodeName;
    if (same) patch(kept, child);
    // Moving an element would lose its focus and scroll position, so what stands before it goes instead.
    while (same && next !== kept && !next.id) (next = next.nextSibling).previousSibling.remove();
    if (same && kept === next) next = next.nextSibling;
    else node.insertBefore(same ? kept : child, next);
  }
  while (node.childNodes.length > wanted.length) node.lastChild.remove();
}

function appendLog(log, fresh) {
  const following = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  log.append(...fresh.childNodes);
  if (following) log.scrollTop = log.scrollHeight;
}

// Resolves to the page that the server answered with. A session that has ended leads to the sign-in page.
async function request(url, options) {
  const reply = await fetch(url, options);
  if (reply.redirected) location.reload();
  return { ok: reply.ok && !reply.redirected, page: parse(await reply.text()) };
}

function show(page) {
  document.title = page.title;
  byId("main").dataset.refresh = page.getElementById("main").dataset.refresh;
  for (const part of document.querySelectorAll("[data-live]")) {
    const fresh = page.getElementById(part.id);
    if (fresh) patch(part, fresh);
  }
}

function showFailure(place, page, fallback) {
  const line = Object.assign(document.createElement("p"), { className: "problem", textContent: fallback });
  place.replaceChildren(page?.getElementById("outcome") ?? line);
}

async function refresh() {
  const url = new URL(location);
  if (byId("log")) url.searchParams.set("log_after", byId("log").dataset.cursor);
  const { ok, page } = await request(url).catch(() => ({}));
  byId("offline").hidden = Boolean(ok);
  if (ok) show(page);
}

async function keepFresh() {
  for (let seconds; (seconds = Number(byId("main").dataset.refresh)); ) {
    await new Promise((resolve) => setTimeout(resolve, 1000 * (document.hidden ? 10 : seconds)));
    await refresh();
  }
}

function followForm(form) {
  let timer, latest;
  async function plan(own) {
    const options = { method: "POST", body: new URLSearchParams(new FormData(form)), signal: own.signal };
    const { ok, page } = await request(byId("refresh-plan").formAction, options).catch(() => ({}));
    if (own !== latest) return;
    form.removeAttribute("aria-busy");
    if (!ok) {
      byId("plan-state").replaceChildren();
      return showFailure(byId("plan"), page, "The server did not answer. Plan again in a moment.");
    }
    show(page);
    for (const control of form.querySelectorAll("[aria-describedby]")) {
      control.setAttribute("aria-invalid", byId(`${control.id}-problems`).childElementCount > 0);
    }
  }
  function planIn(milliseconds) {
    clearTimeout(timer);
    latest?.abort();
    latest = new AbortController();
    form.setAttribute("aria-busy", "true");
    timer = setTimeout(plan, milliseconds, latest);
  }
  function showMethodFields() {
    for (const field of form.querySelectorAll("[data-methods]")) {
      field.hidden = !field.dataset.methods.split(" ").includes(byId("method.type").value);
    }
  }
  byId("method.type").addEventListener("input", showMethodFields);
  form.addEventListener("input", ({ target }) => target.name && planIn(350));
  byId("refresh-plan").addEventListener("click", (event) => {
    event.preventDefault();
    planIn(0);
  });
  addEventListener("pageshow", () => planIn(0));
}

async function upload(input) {
  const [file] = input.files;
  const outcome = byId("upload-outcome");
  input.value = ""; // So that the same file can be chosen again, once it is corrected.
  if (!file) return;
  if (file.size > Number(input.dataset.limit)) return showFailure(outcome, null, input.dataset.tooLarge);
  outcome.textContent = `Uploading and reading ${file.name}…`;
  const query = new URLSearchParams({ name: file.name, column: byId("calibration.column").value.trim() });
  const headers = { "Quantkiln-Csrf": document.querySelector("meta[name=csrf]").content };
  const options = { method: "POST", headers, body: file };
  const { ok, page } = await request(`${input.dataset.upload}?${query}`, options).catch(() => ({}));
  if (!ok) return showFailure(outcome, page, "The upload broke off. Try again.");
  outcome.replaceChildren(page.getElementById("outcome"));
  const field = byId("calibration.dataset");
  if (!field) return refresh();
  field.value = outcome.firstChild.dataset.dataset;
  byId("calibration.config").value = "";
  field.dispatchEvent(new Event("input", { bubbles: true }));
}

async function copy(button) {
  const code = button.parentElement.querySelector("code");
  const label = button.querySelector("span");
  try {
    await navigator.clipboard.writeText(code.textContent);
    label.textContent = "Copied";
  } catch {
    getSelection().selectAllChildren(code); // Plain HTTP has no clipboard API.
    label.textContent = document.execCommand("copy") ? "Copied" : "Selected";
  }
  setTimeout(() => (label.textContent = "Copy"), 2000);
}

function switchTheme() {
  const { dataset } = document.documentElement;
  const dark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  dataset.theme = localStorage.quantkilnTheme = dark ? "light" : "dark";
}

document.addEventListener("click", ({ target }) => {
  if (target.closest("[data-copy]")) copy(target.closest("[data-copy]"));
  if (target.closest("[data-theme-switch]")) switchTheme();
});
document.addEventListener("change", ({ target }) => target.dataset.upload && upload(target));
document.addEventListener("submit", (event) => {
  const question = event.target.dataset.confirm;
  if (question && !confirm(question)) event.preventDefault();
});
document.addEventListener("keydown", (event) => {
  const search = document.querySelector("[type=search]");
  if (event.key !== "/" || !search || event.target === search) return;
  event.preventDefault();
  search.select();
});

if (byId("log")) byId("log").scrollTop = byId("log").scrollHeight;
if (byId("new-job")) followForm(byId("new-job"));
keepFresh();
