#include "chart.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "page.hpp"

namespace rowstow::internal {
namespace {

std::string tooltip_of(std::string_view text) { return text.empty() ? "" : element("title", text); }

}  // namespace

double Axis::share(double value) const {
  if (!logarithmic) return (value - low) / (high - low);
  return std::log(std::max(value, low) / low) / std::log(high / low);
}

Axis linear_axis(double high, std::string title, const TickLabel& label, int ticks) {
  if (!(high > 0) || !std::isfinite(high)) high = 1;
  const double power = std::pow(10, std::floor(std::log10(high / ticks)));
  double step = power;
  for (double multiple : {2, 5, 10}) {
    if (high / step > ticks + 1) step = multiple * power;
  }
  const int steps = static_cast<int>(std::ceil(high / step - 1e-9));
  Axis axis{.high = steps * step, .title = std::move(title)};
  for (int i = 0; i <= steps; ++i) {
    axis.ticks.push_back({i * step, label ? label(i * step) : fmt::format("{:g}", i * step)});
  }
  return axis;
}

Axis bytes_axis(double high, const std::string& title) {
  double unit = 1;
  const char* name = "bytes";
  for (const char* larger : {"KiB", "MiB", "GiB", "TiB"}) {
    if (high < 2048 * unit) break;
    unit *= 1024;
    name = larger;
  }
  Axis axis = linear_axis(high / unit, fmt::format("{} ({})", title, name));
  axis.high *= unit;
  for (Tick& tick : axis.ticks) tick.at *= unit;
  return axis;
}

Axis log_axis(double low, double high, std::string title, const TickLabel& label, int ticks) {
  Axis axis{low, high, true, std::move(title)};
  const double decades = std::log10(high / low);
  const int stride = std::max(1, static_cast<int>(std::ceil(decades / ticks)));
  const int last = static_cast<int>(std::floor(std::log10(high) + 1e-9));
  for (int exponent = last; exponent >= std::log10(low) - 1; exponent -= stride) {
    for (double multiple : {1, 2, 5}) {
      const double at = multiple * std::pow(10, exponent);
      const bool wanted = multiple == 1 || 3 * decades <= ticks;
      if (wanted && at >= low * (1 - 1e-9) && at <= high * (1 + 1e-9)) {
        axis.ticks.push_back({at, label(at)});
      }
    }
  }
  return axis;
}

Axis index_axis(int count, std::string title) {
  Axis axis{.high = static_cast<double>(count), .title = std::move(title)};
  int stride = 1;
  while (count > 16 * stride) stride *= 2;
  for (int i = 0; i < count; i += stride) axis.ticks.push_back({i + 0.5, fmt::to_string(i)});
  return axis;
}

Chart::Chart(const Frame& frame, Axis x, Axis y)
    : frame_(frame), x_(std::move(x)), y_(std::move(y)) {
  const double bottom = frame.height - frame.bottom;
  for (const Tick& tick : y_.ticks) {
    line({{x_.low, tick.at}, {x_.high, tick.at}}, "grid");
    text({frame.left - 6, pixel({x_.low, tick.at}).y + 4}, tick.label, "end");
  }
  for (const Tick& tick : x_.ticks) {
    text({pixel({tick.at, y_.low}).x, bottom + 19}, tick.label, "middle");
  }
  if (!x_.title.empty()) {
    text({(frame.left + frame.width - frame.right) / 2, bottom + 35}, x_.title, "middle");
  }
  if (y_.title.empty()) return;
  body_ += fmt::format(
      R"svg(<text transform="translate(12 {:.0f}) rotate(-90)" text-anchor="middle">{}</text>)svg",
      (frame.top + bottom) / 2, escaped(y_.title));
}

Point Chart::pixel(Point point) const {
  return {frame_.left + x_.share(point.x) * (frame_.width - frame_.left - frame_.right),
          frame_.top + (1 - y_.share(point.y)) * (frame_.height - frame_.top - frame_.bottom)};
}

void Chart::boxes(const std::vector<std::pair<Point, Point>>& corners, std::string_view look) {
  std::string path;
  for (const auto& [corner, opposite] : corners) {
    const Point from = pixel(corner);
    const Point to = pixel(opposite);
    if (std::abs(to.y - from.y) < 0.05) continue;
    path += fmt::format("M{0:.1f} {1:.1f}H{2:.1f}V{3:.1f}H{0:.1f}z", from.x, from.y, to.x, to.y);
  }
  if (!path.empty()) body_ += fmt::format("<path class=\"{}\" d=\"{}\"/>\n", look, path);
}

void Chart::hover(Point corner, Point opposite, std::string_view tooltip) {
  const Point from = pixel(corner);
  const Point to = pixel(opposite);
  body_ += fmt::format(
      "<path class=\"hover\" d=\"M{0:.1f} {1:.0f}H{2:.1f}V{3:.0f}H{0:.1f}z\">{4}</path>\n", from.x,
      from.y, to.x, to.y, tooltip_of(tooltip));
}

std::string Chart::path_through(const std::vector<Point>& points) const {
  std::string path;
  for (const Point& point : points) {
    path +=
        fmt::format("{}{:.1f} {:.1f}", path.empty() ? 'M' : 'L', pixel(point).x, pixel(point).y);
  }
  return path;
}

void Chart::line(const std::vector<Point>& points, std::string_view look) {
  if (points.size() < 2) return;
  body_ += fmt::format("<path class=\"{}\" d=\"{}\"/>\n", look, path_through(points));
}

void Chart::dot(Point point, double radius, std::string_view look, std::string_view tooltip) {
  const Point at = pixel(point);
  body_ += fmt::format("<circle class=\"{}\" cx=\"{:.1f}\" cy=\"{:.1f}\" r=\"{}\">{}</circle>\n",
                       look, at.x, at.y, radius, tooltip_of(tooltip));
  taken_.push_back({{at.x - radius, at.y - radius}, {at.x + radius, at.y + radius}});
}

void Chart::cross(Point point, std::string_view look, std::string_view tooltip) {
  const Point at = pixel(point);
  body_ += fmt::format("<path class=\"line {}\" d=\"M{:.1f} {:.1f}l8 8m0-8l-8 8\">{}</path>\n",
                       look, at.x - 4, at.y - 4, tooltip_of(tooltip));
}

void Chart::text(Point at, std::string_view words, std::string_view anchor, std::string_view look) {
  body_ +=
      fmt::format("<text x=\"{:.0f}\" y=\"{:.0f}\" text-anchor=\"{}\"{}>{}</text>\n", at.x, at.y,
                  anchor, look.empty() ? "" : fmt::format(R"( class="{}")", look), escaped(words));
}

void Chart::label(Point point, std::string_view words) {
  constexpr double kLetterWidth = 7.4;
  constexpr double kHeight = 15;
  const Point at = pixel(point);
  const double width = kLetterWidth * static_cast<double>(words.size());
  for (const Point offset : {Point{-width / 2, -22},
                             {10, -6},
                             {-width - 10, -6},
                             {-width / 2, 9},
                             {8, -20},
                             {-width - 8, -20},
                             {8, 7},
                             {-width - 8, 7}}) {
    const Point from{at.x + offset.x, at.y + offset.y};
    const Point to{from.x + width, from.y + kHeight};
    const bool inside = from.x >= frame_.left && to.x <= frame_.width && from.y >= 0 &&
                        to.y <= frame_.height - frame_.bottom;
    if (!inside || std::ranges::any_of(taken_, [&](const auto& box) {
          return from.x < box.second.x && box.first.x < to.x && from.y < box.second.y &&
                 box.first.y < to.y;
        })) {
      continue;
    }
    taken_.emplace_back(from, to);
    const char* anchor = offset.x > 0 ? "start" : offset.x < -width ? "end" : "middle";
    const double x = offset.x > 0 ? from.x : offset.x < -width ? to.x : at.x;
    return text({x, to.y - 3}, words, anchor, "halo");
  }
}

std::string Chart::svg(std::string_view description) const {
  return fmt::format("<svg viewBox=\"0 0 {} {}\" role=\"img\" aria-label=\"{}\">\n{}</svg>\n",
                     frame_.width, frame_.height, escaped(description), body_);
}

std::string figure(std::string_view heading, const std::vector<LegendEntry>& legend,
                   std::string_view html, std::string_view caption) {
  std::string keys;
  for (const LegendEntry& entry : legend) {
    keys += fmt::format(R"(<span><i class="{}"></i>{}</span>)", entry.look, escaped(entry.label));
  }
  return fmt::format(
      "<figure>{}<div class=\"legend\">{}</div>\n<div class=\"scroll\">{}</div>{}</figure>\n",
      heading.empty() ? "" : element("h3", heading), keys, html,
      caption.empty() ? "" : element("figcaption", caption));
}

}  // namespace rowstow::internal
