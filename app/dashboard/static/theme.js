// Apart from dashboard.js, because this must run before the first paint.
if (localStorage.quantkilnTheme) document.documentElement.dataset.theme = localStorage.quantkilnTheme;
