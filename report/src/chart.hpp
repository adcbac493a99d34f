#pragma once

// Inline SVG. Looks are the page's CSS classes, so that charts follow its colour scheme.

#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace rowstow::internal {

inline constexpr double kPageWidth = 960;

struct Point {
  double x = 0;
  double y = 0;
};

struct Tick {
  double at = 0;
  std::string label;
};

struct Axis {
  double low = 0;
  double high = 1;
  bool logarithmic = false;
  std::string title;
  std::vector<Tick> ticks;

  /// From 0 at `low` to 1 at `high`.
  double share(double value) const;
};

using TickLabel = std::function<std::string(double)>;

/// From 0 to a round number that is at least `high`.
Axis linear_axis(double high, std::string title, const TickLabel& label = {}, int ticks = 5);
/// The same, labelled in the binary unit that suits.
Axis bytes_axis(double high, const std::string& title);
/// Covers `low` to `high`, both above 0, with ticks at round numbers.
Axis log_axis(double low, double high, std::string title, const TickLabel& label, int ticks = 8);
/// One place for each of `count` items, from 0 to `count`.
Axis index_axis(int count, std::string title);

struct Frame {
  double width = kPageWidth;
  double height = 240;
  double left = 64;
  double right = 16;
  double top = 12;
  double bottom = 40;
};

/// Methods take the axes' units unless they say pixels.
class Chart {
 public:
  Chart(const Frame& frame, Axis x, Axis y);

  Point pixel(Point point) const;
  /// Many rectangles of one look, each from a corner to the opposite one.
  void boxes(const std::vector<std::pair<Point, Point>>& corners, std::string_view look);
  /// Invisible, with a tooltip.
  void hover(Point corner, Point opposite, std::string_view tooltip);
  void line(const std::vector<Point>& points, std::string_view look);

  void dot(Point point, double radius, std::string_view look, std::string_view tooltip = {});
  void cross(Point point, std::string_view look, std::string_view tooltip);
  /// At a position in pixels; `anchor` is start, middle or end.
  void text(Point at, std::string_view words, std::string_view anchor, std::string_view look = {});
  /// Beside a point, on a side that no earlier label has taken; nowhere if there is none.
  void label(Point point, std::string_view words);

  std::string svg(std::string_view description) const;

 private:
  std::string path_through(const std::vector<Point>& points) const;

  Frame frame_;
  Axis x_;
  Axis y_;
  std::string body_;
  /// In pixels: the labels and dots so far.
  std::vector<std::pair<Point, Point>> taken_;
};

struct LegendEntry {
  std::string look;
  std::string label;
};

/// The chart under its heading and legend, and above its caption.
std::string figure(std::string_view heading, const std::vector<LegendEntry>& legend,
                   std::string_view html, std::string_view caption = {});

}  // namespace rowstow::internal
