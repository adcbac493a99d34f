#include "page.hpp"

#include <fmt/format.h>

#include "summary_text.hpp"

namespace rowstow::internal {
namespace {

// The series' colours are Okabe and Ito's, which stay apart under colour blindness.
constexpr std::string_view kStyle = R"css(
:root{color-scheme:light dark;--page:#fff;--panel:#f4f6f8;--ink:#1b2129;--soft:#566170;--rule:#d9dee4;--bar:#d5eaf8;
--good:#0b7350;--bad:#b3261e;--c0:#0072b2;--c1:#56b4e9;--c2:#009e73;--c3:#e69f00;--c4:#cc79a7;--c5:#d55e00;--c6:#9aa4b0}
@media screen and (prefers-color-scheme:dark){:root{--page:#14181d;--panel:#1e242c;--ink:#e6eaef;--soft:#a3aebb;
--rule:#343d48;--bar:#1d3f5a;--good:#4fd1a1;--bad:#ff8a80;--c0:#2f8fd6;--c1:#8fd0f5;--c2:#1fb88b;--c5:#f0772b;--c6:#74808e}}
*{box-sizing:border-box;print-color-adjust:exact;-webkit-print-color-adjust:exact}
body{margin:0 auto;padding:24px 20px 48px;max-width:1120px;background:var(--page);color:var(--ink);
font:15px/1.5 system-ui,-apple-system,"Segoe UI",Roboto,"Liberation Sans",sans-serif;overflow-wrap:anywhere}
h1{font-size:26px;line-height:1.25;margin:0 0 8px}
h2{font-size:19px;margin:32px 0 6px;break-after:avoid}
h3{font-size:15px;margin:18px 0 2px;break-after:avoid}
p,ul,ol{margin:6px 0}li{margin:3px 0}
.subject,.note,figcaption{color:var(--soft);font-size:13.5px}
.verdict{border-left:5px solid var(--good);padding:2px 0 2px 16px;margin-top:8px}
.verdict.bad{border-color:var(--bad)}.verdict.bad h1{color:var(--bad)}
.tiles{display:grid;grid-template-columns:repeat(auto-fit,minmax(170px,1fr));gap:10px;margin:18px 0 0}
.tiles div{background:var(--panel);border-radius:6px;padding:10px 14px}
.tiles dt,.tiles dd+dd{color:var(--soft);font-size:13px;font-weight:400}
.tiles dd{margin:0;font-size:21px;font-weight:600}
.answer{margin-top:18px;break-inside:avoid}.answer h3{font-size:21px;margin:0}.answer .given{color:var(--soft);margin:0}
.answer .tiles{margin-top:6px;grid-template-columns:repeat(auto-fit,minmax(210px,1fr))}
summary{cursor:pointer;margin:10px 0;color:var(--soft)}
figure{margin:8px 0 0;break-inside:avoid}.scroll{overflow-x:auto}
svg{display:block;width:100%;height:auto}.scroll>svg{min-width:720px}
svg text{fill:var(--soft);font-size:12px}svg .strong{fill:var(--ink);font-weight:600}
svg .halo{fill:var(--ink);paint-order:stroke;stroke:var(--page);stroke-width:4px;stroke-linejoin:round}
.grid{stroke:var(--rule);fill:none}.limit{stroke:var(--ink);stroke-width:1.5;stroke-dasharray:6 4;fill:none}
.hover{fill:transparent}.band{fill:var(--panel)}.solid{fill:var(--c)}
.line{fill:none;stroke:var(--c);stroke-width:2;stroke-linejoin:round}
.ring{fill:var(--page);stroke:var(--c);stroke-width:1.5}.dot{fill:var(--c);stroke:var(--page);stroke-width:1.5}
.c0{--c:var(--c0)}.c1{--c:var(--c1)}.c2{--c:var(--c2)}.c3{--c:var(--c3)}.c4{--c:var(--c4)}.c5{--c:var(--c5)}
.c6{--c:var(--c6)}.ink{--c:var(--ink)}.red{--c:var(--bad)}
.legend{display:flex;flex-wrap:wrap;gap:2px 16px;font-size:13px;margin:4px 0}
.legend i{display:inline-block;width:11px;height:11px;margin-right:6px;vertical-align:-1px;background:var(--c)}
.legend .limit,.legend .line{width:20px;height:0;vertical-align:3px;background:none;border-top:2px solid var(--c)}
.legend .limit{border-top:2px dashed var(--ink)}.legend .dot,.legend .ring{border-radius:50%}
.legend .ring{background:none;border:2px solid var(--c)}
.multiples{display:grid;grid-template-columns:repeat(auto-fill,minmax(215px,1fr));gap:4px 8px}
table{border-collapse:collapse;width:100%;font-size:13px;font-variant-numeric:tabular-nums}
th,td{padding:4px 7px;text-align:left;vertical-align:top;border-bottom:1px solid var(--rule);overflow-wrap:normal}
th{color:var(--soft);vertical-align:bottom}td.long{overflow-wrap:anywhere;min-width:190px}
td{white-space:nowrap}td.long,td.list{white-space:normal}.n{text-align:right}tr{break-inside:avoid}
td.bar{min-width:90px;background:linear-gradient(var(--bar),var(--bar)) 100% 4px/var(--w) 19px no-repeat}
tr.best td{font-weight:600;background-color:var(--panel)}tr.fails td:last-child{color:var(--bad)}
th button{all:unset;cursor:pointer}th button:focus-visible{outline:2px solid var(--c0)}
th[aria-sort=ascending] button:after{content:" \2191"}th[aria-sort=descending] button:after{content:" \2193"}
.tall{max-height:640px;overflow:auto}.tall th{position:sticky;top:0;background:var(--page)}
pre,code{font:13px/1.5 ui-monospace,Menlo,Consolas,"Liberation Mono",monospace}
pre{background:var(--panel);border-radius:6px;padding:10px 14px;white-space:pre-wrap;margin:6px 0}
@media print{:root{color-scheme:light}body{max-width:none;padding:0;font-size:12px}table{font-size:9px}th,td{padding:2px 4px}
.tall,.scroll{max-height:none;overflow:visible}.tall th{position:static}.scroll>svg{min-width:0}
td.bar{min-width:0;background:none}td.long{min-width:80px}.tiles{grid-template-columns:repeat(4,1fr)}}
)css";

// Headings become buttons only here, so that without scripts nothing looks clickable.
constexpr std::string_view kScript = R"js(
for (const table of document.querySelectorAll("table")) {
  const headings = [...table.tHead.rows[0].cells], body = table.tBodies[0];
  const order = new Intl.Collator("en", {numeric: true});
  headings.forEach((heading, column) => {
    const button = document.createElement("button");
    button.append(...heading.childNodes);
    heading.append(button);
    button.onclick = () => {
      const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
      for (const other of headings) other.removeAttribute("aria-sort");
      heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
      const numeric = heading.classList.contains("n");
      const keyed = [...body.rows].map(row => {
        const cell = row.cells[Math.min(column, row.cells.length - 1)];
        return [numeric ? cell.dataset.v ?? "" : cell.textContent, row];
      });
      keyed.sort(([a], [b]) => (a === "") - (b === "") || sign * (numeric ? a - b : order.compare(a, b)));
      body.replaceChildren(...keyed.map(([, row]) => row));
    };
  });
}
)js";

/// Longer cells may wrap.
constexpr std::size_t kLongText = 22;
/// Longer tables scroll.
constexpr std::size_t kTallRows = 40;

std::string cell_html(const Cell& cell, bool numeric, double bar_scale) {
  const bool is_list = cell.text.find(", ") != std::string::npos;
  if (!numeric && cell.text.size() <= kLongText)
    return element("td", cell.text, is_list ? "list" : "");
  if (!numeric) {
    std::string html;
    for (char letter : escaped(cell.text))
      html += letter == '_' ? "_<wbr>" : std::string(1, letter);
    return "<td class=\"long\">" + html + "</td>";
  }
  if (!cell.number) return "<td></td>";
  const std::string look =
      bar_scale > 0 ? fmt::format(R"("n bar" style="--w:{:.0f}%")", 100 * *cell.number / bar_scale)
      : is_list     ? R"("n list")"
                    : R"("n")";
  return fmt::format(R"(<td class={} data-v="{:.10g}">{}</td>)", look, *cell.number,
                     escaped(cell.text));
}

}  // namespace

std::string escaped(std::string_view text) {
  std::string html;
  for (char letter : printable(text)) {
    switch (letter) {
      case '&': html += "&amp;"; break;
      case '<': html += "&lt;"; break;
      case '>': html += "&gt;"; break;
      case '"': html += "&quot;"; break;
      case '\'': html += "&#39;"; break;
      default: html += letter;
    }
  }
  return html;
}

std::string shortened(const std::string& text, std::size_t letters) {
  std::vector<std::size_t> starts;
  std::vector<double> widths;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const auto byte = static_cast<unsigned char>(text[i]);
    if ((byte & 0xC0) == 0x80) continue;  // not the first byte of a letter
    const bool wide =
        byte >= 0xE3 || std::string_view("mwMW@%").find(text[i]) != std::string_view::npos;
    starts.push_back(i);
    widths.push_back(wide ? 1.7 : std::isupper(byte) != 0 ? 1.2 : 1);
  }
  const auto room = static_cast<double>(letters);
  if (std::accumulate(widths.begin(), widths.end(), 0.0) <= room) return text;
  std::size_t head = 0;
  std::size_t tail = widths.size() - 1;
  for (double used = 2 + widths[tail]; used + widths[head] + widths[tail - 1] <= room;) {
    used += widths[head++];
    used += widths[--tail];
  }
  return text.substr(0, starts[head]) + "…" + text.substr(starts[tail]);
}

std::vector<std::string> short_names(std::vector<std::string> names, std::size_t letters) {
  for (std::string& name : names) name = printable(name);
  const auto too_long = [&](const std::string& name) { return shortened(name, letters) != name; };
  const auto cut_shared = [&](bool at_start) {
    if (names.size() < 2 || std::ranges::none_of(names, too_long)) return;
    if (!at_start) {
      for (std::string& name : names) std::ranges::reverse(name);
    }
    std::string shared = names.front();
    for (const std::string& name : names)
      shared.erase(std::ranges::mismatch(shared, name).in1, shared.end());
    // Up to a separator, which also keeps letters whole.
    const std::size_t cut = shared.find_last_of("._-/ ");
    for (std::string& name : names) {
      if (cut != std::string::npos) name.erase(0, cut);
      if (!at_start) std::ranges::reverse(name);
      if (cut != std::string::npos) name.insert(at_start ? 0 : name.size(), "…");
    }
  };
  cut_shared(true);
  cut_shared(false);
  for (std::string& name : names) name = shortened(name, letters);
  return names;
}

std::string element(std::string_view tag, std::string_view text, std::string_view css_class) {
  return fmt::format("<{0}{1}>{2}</{0}>", tag,
                     css_class.empty() ? "" : fmt::format(R"( class="{}")", css_class),
                     escaped(text));
}

std::string bullet_list(const std::vector<std::string>& items) {
  std::string html;
  for (const std::string& item : items) html += element("li", item) + "\n";
  return html.empty() ? html : "<ul>\n" + html + "</ul>\n";
}

std::string section(std::string_view heading, std::string_view html) {
  if (html.empty()) return {};
  return fmt::format("<section>\n{}\n{}</section>\n", element("h2", heading), html);
}

std::string tiles(const std::vector<Tile>& figures) {
  std::string html;
  for (const Tile& tile : figures) {
    html += fmt::format("<div>{}{}{}</div>\n", element("dt", tile.label),
                        element("dd", tile.figure), element("dd", tile.remark));
  }
  return html.empty() ? html : "<dl class=\"tiles\">\n" + html + "</dl>\n";
}

std::string verdict_block(bool good, std::string_view verdict, std::string_view html) {
  return fmt::format("<header class=\"verdict{}\">\n{}\n{}</header>\n", good ? "" : " bad",
                     element("h1", verdict), html);
}

std::string fixes_html(const std::vector<Fix>& fixes) {
  if (fixes.empty()) return {};
  std::string html = element("p", "Each change was verified by planning with it.", "note") + "<ol>";
  for (const Fix& fix : fixes) {
    std::string words =
        fmt::format("{}: about {} per step.", fix.description, format_ms(fix.cost_ms));
    words[0] = static_cast<char>(std::toupper(static_cast<unsigned char>(words[0])));
    html +=
        fmt::format("<li>{}{}</li>\n", escaped(words),
                    fix.settings.empty() ? "" : element("pre", trimmed(set_flags(fix.settings))));
  }
  return html + "</ol>\n";
}

std::string sortable_table(const Sheet& sheet, const TableStyle& style) {
  std::string html = fmt::format(R"(<div class="{}" tabindex="0"><table><thead><tr>)",
                                 sheet.rows.size() > kTallRows ? "tall" : "scroll");
  std::vector<std::size_t> shown;
  double bar_scale = 0;
  for (std::size_t i = 0; i < sheet.columns.size(); ++i) {
    if (!sheet.shows(i)) continue;
    const Column& column = sheet.columns[i];
    shown.push_back(i);
    html += element("th", column.heading, column.numeric ? "n" : "");
    if (column.key != style.bar_key) continue;
    for (const auto& row : sheet.rows) bar_scale = std::max(bar_scale, row[i].number.value_or(0));
  }
  html += "</tr></thead><tbody>\n";
  for (std::size_t row = 0; row < sheet.rows.size(); ++row) {
    const bool plain = style.row_classes.empty() || style.row_classes[row].empty();
    html += plain ? "<tr>" : fmt::format(R"(<tr class="{}">)", style.row_classes[row]);
    for (const std::size_t& i : shown) {
      const Column& column = sheet.columns[i];
      if (column.key == style.span_key && !sheet.rows[row][i].number) {
        html += fmt::format(R"(<td class="long" colspan="{}">{}</td>)", &shown.back() - &i + 1,
                            escaped(sheet.rows[row][shown.back()].text));
        break;
      }
      html += cell_html(sheet.rows[row][i], column.numeric,
                        column.key == style.bar_key ? bar_scale : 0);
    }
    html += "</tr>\n";
  }
  return html + "</tbody></table></div>\n";
}

std::string page(std::string_view title, std::string_view html,
                 const std::vector<std::string>& assumptions, const PageOptions& options) {
  const std::string subject =
      fmt::format("rowstow {}{}{}", title, options.subject.empty() ? "" : " for ", options.subject);
  return fmt::format(
      R"(<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width,initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none';style-src 'unsafe-inline';script-src 'unsafe-inline'">
{}
<style>{}</style>
</head>
<body>
{}
{}{}{}<script>{}</script>
</body>
</html>
)",
      element("title", subject), kStyle, element("p", subject, "subject"), html,
      section("Assumptions", bullet_list(assumptions)),
      section("Reproduce", options.command.empty() ? "" : element("pre", options.command)),
      kScript);
}

}  // namespace rowstow::internal
