// Computes the scores' tangents from those of the queries, the keys and the options' operands.
#pragma once

#include "cpu/kernels/recompute.h"

namespace jax_attn::cpu {
namespace {

// A set of tangent directions, with one bit for each. It identifies a derivative: 0 is the value itself, 1 and 2 are
// the first derivatives, and 3 is the mixed second derivative.
using DirectionSet = int;
constexpr DirectionSet kJetSize = 4;

// A value and its derivatives, indexed by `DirectionSet`. A derivative that is zero has null data.
template <typename T>
using Jet = std::array<T, kJetSize>;

// The product rule: calls `term(a_part, b_part)` for each nonzero term of the derivative of a * b along `set`.
template <typename A, typename B, typename Term>
ALWAYS_INLINE void for_each_term(DirectionSet set, const Jet<A>& a, const Jet<B>& b, Term term) {
  for (DirectionSet subset = 0; subset <= set; ++subset) {
    if ((subset & set) == subset && a[subset].data && b[set ^ subset].data) term(a[subset], b[set ^ subset]);
  }
}

// Computes `factor` times the derivative along `set` of the matrix product of two jets.
void gemm_jets(Panel result, DirectionSet set, const Jet<Panel>& lhs, const Jet<Panel>& rhs, GemmShape shape,
               float factor, Prefetcher& prefetcher) {
  bool is_started = false;
  for_each_term(set, lhs, rhs, [&](Panel a, Panel b) {
    gemm(result, untransposed(a), b, shape, std::exchange(is_started, true) ? add(factor) : assign(factor), prefetcher);
  });
  if (!is_started) clear(result, shape.rows);
}

Jet<Panel> from(Jet<Panel> panels, Index row, Index column = 0) {
  for (Panel& each : panels) each = each.data ? each.from(row, column) : each;
  return panels;
}

// The inputs of a call with their tangents. `all` is the set of all its directions.
struct Tangents {
  const DirectionSet all;
  Jet<TensorView> query, key, value;
  Jet<ScoreMatrixView> bias;
  Jet<const float*> slopes = {};

  // Unless the score is just scale * q.k + bias + ALiBi, this program computes the tangents of all the score changes.
  const Program score_jvp;
  const bool programs_have_scale;

  Tangents(const Call& call, Index max_directions)
      : all(call.constant("directions", 0) == 2 && max_directions == 2 ? 3 : 1),
        query{call.query},
        key{call.key},
        value{call.value},
        score_jvp(call, "change_tangents", {.tiles = (1 << kGradientTile) - 1}),
        programs_have_scale(call.constant("programs_have_scale", 0)) {
    require(call.constant("directions", 0) == std::popcount(unsigned(all)), "directions", "is out of range");
    for (DirectionSet one = 1; one <= all; one *= 2) {
      const std::string prefix = {'t', char('0' + one), '_'};
      query[one] = tensor_in_query_dtype(call, prefix + "query", "btnd");
      key[one] = tensor_in_query_dtype(call, prefix + "key", "bskd");
      value[one] = tensor_in_query_dtype(call, prefix + "value", "bskv");
      bias[one] = call.score_matrix((prefix + "bias").c_str(), false);
      slopes[one] = call.array<float>((prefix + "slopes").c_str(), "bn");
    }
  }

  static TensorView tensor_in_query_dtype(const Call& call, const std::string& name, std::string_view axes) {
    const TensorView found = call.tensor(name.c_str(), axes);
    require(!found.data || found.dtype == call.query.dtype, name, "has the wrong dtype");
    return found;
  }
};

// Calls `allocate()` for each part of the jet that has data, and returns the panels.
template <typename Take>
Jet<Panel> panels_for(const Jet<TensorView>& inputs, Take allocate) {
  Jet<Panel> panels = {};
  for (DirectionSet set = 0; set < kJetSize; ++set) {
    if (inputs[set].data) panels[set] = allocate();
  }
  return panels;
}

// One work item's tiles for the scores and their derivatives. `compute` fills `scores` for one subtile.
class ScoreJet {
 public:
  ScoreJet(const Call& call, const ScoreOptions& options, const Tangents& tangents, Scratch& scratch)
      : call_(call), score_transform_(options.score_transform), tangents_(tangents) {
    const Index tiles = tangents.score_jvp ? std::ssize(context.tiles) : kJetSize;
    for (Index number = 0; number < tiles; ++number) context.tiles[number] = Panel::allocate_tile(scratch).data;
    for (DirectionSet set = 0; set <= tangents.all; ++set) scores[set] = tile(kScoreTile + set);
  }

  ProgramContext context;
  Jet<Panel> scores = {};

  Panel tile(int number) const { return {context.tiles[number], kTile}; }

  // The factor to apply to Q K^T and its derivatives: the scale, unless the programs apply that themselves.
  float factor_of(Index example) const {
    return tangents_.programs_have_scale ? 1 : score_transform_.scale_of(example);
  }

  // The panels begin at the subtile's first query and key.
  void compute(const Subtile& subtile, const Jet<Panel>& queries, const Jet<Panel>& transposed_keys,
               Prefetcher& prefetcher) {
    const Index rows = subtile.queries.size();
    const GemmShape shape = {rows, subtile.keys.size(), call_.query.width};
    const bool has_program = bool(tangents_.score_jvp);
    recompute_qk(call_, subtile, score_transform_.scale_of(subtile.example), queries[0], transposed_keys[0], scores[0],
                 prefetcher);
    if (has_program && !tangents_.programs_have_scale)
      std::copy(scores[0][0], scores[0][rows], tile(kProductTile).data);
    score_transform_.apply(subtile, scores[0]);

    for (DirectionSet set = !(has_program && tangents_.programs_have_scale); set <= tangents_.all; ++set) {
      const Panel products = has_program ? tile(kProductTile + set) : scores[set];
      gemm_jets(products, set, queries, transposed_keys, shape, factor_of(subtile.example), prefetcher);
      if (!tangents_.bias[set] && !tangents_.slopes[set]) continue;
      const Panel addends = has_program ? tile(kAddendTile + set) : products;
      if (has_program) clear(addends, rows);
      if (tangents_.bias[set]) add_bias(tangents_.bias[set], subtile, addends);
      if (tangents_.slopes[set]) score_transform_.add_alibi(tangents_.slopes[set], subtile, addends);
    }
    if (!has_program) return;
    clear(tile(kAddendTile), rows);
    score_transform_.add_bias_and_alibi(subtile, tile(kAddendTile));
    interpret(tangents_.score_jvp, subtile, context);
  }

 private:
  const Call& call_;
  const ScoreTransform& score_transform_;
  const Tangents& tangents_;
};

}  // namespace
}  // namespace jax_attn::cpu
