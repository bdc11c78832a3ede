// From the tangents of queries, keys and the options' operands to those of the scores.
#pragma once

#include "cpu/kernels/recomputed.h"

namespace jax_attn::cpu {
namespace {

// A set of directions, with a bit for each. It names a derivative: 0 is the value itself, and 3 the mixed second one.
using Directions = int;
constexpr Directions kMostSets = 4;

// Something with its derivatives. Those that are 0 have no data.
template <typename T>
using Jet = std::array<T, kMostSets>;

// The product rule: calls `term(of_a, of_b)` for each term of the derivative of a * b along `set`.
template <typename A, typename B, typename Term>
ALWAYS_INLINE void for_each_term(Directions set, const Jet<A>& a, const Jet<B>& b, Term term) {
  for (Directions own = 0; own <= set; ++own) {
    if ((own & set) == own && a[own].data && b[set ^ own].data) term(a[own], b[set ^ own]);
  }
}

// The derivative along `set` of the matrix product of two jets, times `factor`.
void multiply_jets(Panel result, Directions set, const Jet<Panel>& left, const Jet<Panel>& right, Shape shape,
                   float factor, Lookahead& lookahead) {
  bool is_started = false;
  for_each_term(set, left, right, [&](Panel a, Panel b) {
    multiply(result, as_is(a), b, shape, std::exchange(is_started, true) ? add(factor) : assign(factor), lookahead);
  });
  if (!is_started) clear(result, shape.rows);
}

Jet<Panel> from(Jet<Panel> panels, Index row, Index column = 0) {
  for (Panel& each : panels) each = each.data ? each.from(row, column) : each;
  return panels;
}

// The inputs of a call that has directions.
struct Tangents {
  const Directions all;
  Jet<Sequence> query, key, value;
  Jet<PerScore> bias;
  Jet<const float*> slopes = {};

  // Where the score is not simply the sum of scale * q.k and other terms, a program has the derivatives of all changes.
  const Program of_changes;
  const bool programs_have_scale;

  Tangents(const Call& call, Index most_directions)
      : all(call.number("directions", 0) == 2 && most_directions == 2 ? 3 : 1),
        query{call.query},
        key{call.key},
        value{call.value},
        of_changes(call, "change_tangents", {.tiles = (1 << kGradientTile) - 1}),
        programs_have_scale(call.number("programs_have_scale", 0)) {
    require(call.number("directions", 0) == std::popcount(unsigned(all)), "directions", "is out of range");
    for (Directions one = 1; one <= all; one *= 2) {
      const std::string prefix = {'t', char('0' + one), '_'};
      query[one] = like_query(call, prefix + "query", "btnd");
      key[one] = like_query(call, prefix + "key", "bskd");
      value[one] = like_query(call, prefix + "value", "bskv");
      bias[one] = call.per_score((prefix + "bias").c_str(), false);
      slopes[one] = call.array<float>((prefix + "slopes").c_str(), "bn");
    }
  }

  static Sequence like_query(const Call& call, const std::string& name, std::string_view axes) {
    const Sequence found = call.sequence(name.c_str(), axes);
    require(!found.data || found.dtype == call.query.dtype, name, "has the wrong dtype");
    return found;
  }
};

// A panel from `take()` for each part of a jet that has data.
template <typename Take>
Jet<Panel> panels_for(const Jet<Sequence>& inputs, Take take) {
  Jet<Panel> panels = {};
  for (Directions set = 0; set < kMostSets; ++set) {
    if (inputs[set].data) panels[set] = take();
  }
  return panels;
}

// One work item's tiles. `compute` leaves a patch's scores and their derivatives in `scores`.
class ScoreJet {
 public:
  ScoreJet(const Call& call, const Options& options, const Tangents& tangents, Scratch& scratch)
      : call_(call), changes_(options.changes), tangents_(tangents) {
    const Index tiles = tangents.of_changes ? std::ssize(context.tiles) : kMostSets;
    for (Index number = 0; number < tiles; ++number) context.tiles[number] = Panel::take_tile(scratch).data;
    for (Directions set = 0; set <= tangents.all; ++set) scores[set] = tile(kScoreTile + set);
  }

  Context context;
  Jet<Panel> scores = {};

  Panel tile(int number) const { return {context.tiles[number], kTile}; }

  // What takes q.k to the product that the programs see.
  float factor_of(Index example) const { return tangents_.programs_have_scale ? 1 : changes_.scale_of(example); }

  // The panels begin at the patch's first query and key.
  void compute(const Patch& patch, const Jet<Panel>& queries, const Jet<Panel>& transposed_keys, Lookahead& lookahead) {
    const Index rows = patch.queries.size();
    const Shape shape = {rows, patch.keys.size(), call_.query.width};
    const bool has_program = bool(tangents_.of_changes);
    recompute_products(call_, patch, changes_.scale_of(patch.example), queries[0], transposed_keys[0], scores[0],
                       lookahead);
    if (has_program && !tangents_.programs_have_scale)
      std::copy(scores[0][0], scores[0][rows], tile(kProductTile).data);
    changes_.finish(patch, scores[0]);

    for (Directions set = !(has_program && tangents_.programs_have_scale); set <= tangents_.all; ++set) {
      const Panel products = has_program ? tile(kProductTile + set) : scores[set];
      multiply_jets(products, set, queries, transposed_keys, shape, factor_of(patch.example), lookahead);
      if (!tangents_.bias[set] && !tangents_.slopes[set]) continue;
      const Panel addends = has_program ? tile(kAddendTile + set) : products;
      if (has_program) clear(addends, rows);
      if (tangents_.bias[set]) add_bias(tangents_.bias[set], patch, addends);
      if (tangents_.slopes[set]) changes_.add_alibi(tangents_.slopes[set], patch, addends);
    }
    if (!has_program) return;
    clear(tile(kAddendTile), rows);
    changes_.add_terms(patch, tile(kAddendTile));
    interpret(tangents_.of_changes, patch, context);
  }

 private:
  const Call& call_;
  const ScoreChanges& changes_;
  const Tangents& tangents_;
};

}  // namespace
}  // namespace jax_attn::cpu
