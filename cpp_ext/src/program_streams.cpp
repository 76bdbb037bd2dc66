// The part of Program that records hyper-connections.
#include "ops/checks.h"
#include "program.h"

namespace kt {
namespace {

int count_streams(Rows streams, Rows one) {
  require(streams.width % one.width == 0 && streams.width / one.width <= kMaxStreams,
          "a residual must be 1 to 16 whole streams");
  return streams.width / one.width;
}

}  // namespace

void Program::merge_streams(Rows streams, std::optional<Rows> weights, Rows out) {
  require(has_width(weights, count_streams(streams, out)), "merge_streams: weights do not fit");
  record([=](Step& step) { kt::merge_streams(step.device, streams, step.rows, weights, out); });
}

void Program::spread(SpreadInputs inputs, Rows out) {
  const int count = count_streams(out, inputs.x);
  require(has_width(inputs.weights, count) && has_width(inputs.streams, out.width) &&
              has_width(inputs.mixing, count * count),
          "spread: widths do not fit");
  record([=](Step& step) { kt::spread(step.device, inputs, step.rows, out); });
}

void Program::stream_weights(StreamRule rule, Rows logits, std::vector<Rows> outs) {
  require((outs.size() == 1 || outs.size() == 3) && rule.scales.size() == outs.size(),
          "stream_weights: there must be one output or three, each with its scale");
  int width = 0;
  for (size_t part = 0; part < outs.size(); width += outs[part++].width) {
    require(outs[part].width == rule.streams * (part == 2 ? rule.streams : 1),
            "stream_weights: an output does not fit");
  }
  require(logits.width == width && int(rule.biases.size()) == width, "stream_weights: the logits do not fit");
  record([=](Step& step) { kt::stream_weights(step.device, rule, logits, step.rows, outs); });
}

void Program::match_streams(Rows keys, Rows queries, Rows out) {
  require(queries.width == keys.width && keys.width % out.width == 0, "match_streams: widths do not fit");
  record([=](Step& step) { kt::match_streams(step.device, keys, queries, step.rows, out); });
}

}  // namespace kt
