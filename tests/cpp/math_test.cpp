// ops/math on scalars, with no torch.

#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <limits>

#include "ops/math/activation.h"
#include "ops/math/mask.h"
#include "ops/math/philox.h"
#include "tests/cpp/known_masks.h"

namespace leanops::test {
namespace {

using math::Activation;

template <class Known>
math::Key key_of(const Known& known) {
  return {static_cast<uint64_t>(known.seed), static_cast<uint64_t>(known.offset)};
}

bool is_kept(const math::MaskRule& rule, int64_t index) {
  return math::exact_keep_bits(rule, index / 8) >> index % 8 & 1;
}

// The philox4x32 10 rows of Random123's kat_vectors.
TEST(Philox, GivesThePublishedBlocks) {
  using Words = std::array<uint32_t, 4>;
  const auto block = [](Words counter, uint32_t key_low, uint32_t key_high) {
    const auto join = [](uint64_t low, uint64_t high) { return high << 32 | low; };
    const auto [words] =
        math::philox({join(key_low, key_high), join(counter[0], counter[1])}, join(counter[2], counter[3]));
    return Words{words[0], words[1], words[2], words[3]};
  };
  EXPECT_EQ(block({0, 0, 0, 0}, 0, 0), (Words{0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8}));
  EXPECT_EQ(block({~0U, ~0U, ~0U, ~0U}, ~0U, ~0U), (Words{0x408f276d, 0x41c83b0e, 0xa20bc7c6, 0x6d5451fd}));
  EXPECT_EQ(block({0x243f6a88, 0x85a308d3, 0x13198a2e, 0x03707344}, 0xa4093822, 0x299f31d0),
            (Words{0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1}));
}

TEST(MaskRule, GivesTheKnownDraws) {
  for (const KnownDraw& known : kKnownDraws) {
    EXPECT_EQ(math::Draws(key_of(known), known.index / 8)[known.index % 8], known.draw) << known.index;
  }
}

TEST(MaskRule, DropsTheKnownElements) {
  for (const KnownMask& known : kKnownMasks) {
    int64_t dropped = 0, sum = 0;
    for (int64_t block = 0; block < known.size / 8; ++block) {
      const uint32_t kept = math::exact_keep_bits({key_of(known), math::threshold_of(known.p)}, block);
      for (int lane = 0; lane < 8; ++lane) {
        if (kept >> lane & 1) continue;
        ++dropped;
        sum += 8 * block + lane;
      }
    }
    EXPECT_EQ(dropped, known.dropped);
    EXPECT_EQ(sum, known.sum_of_dropped_indices);
  }
}

TEST(MaskRule, SettlesATieOnTheHighHalfByTheLowHalf) {
  for (const KnownDraw& known : kKnownDraws) {
    const math::MaskRule keeps{key_of(known), math::threshold_of(last_p_to_keep(known.draw))};
    const math::MaskRule drops{key_of(known), math::threshold_of(first_p_to_drop(known.draw))};
    EXPECT_EQ(math::tie_of(keeps), known.draw >> 16);
    EXPECT_EQ(math::tie_of(drops), known.draw >> 16);
    EXPECT_TRUE(is_kept(keeps, known.index));
    EXPECT_FALSE(is_kept(drops, known.index));
  }
}

TEST(MaskRule, KeepsAllAtZeroAndNoneNearOne) {
  EXPECT_EQ(math::exact_keep_bits({{1, 2}, math::threshold_of(0)}, 3), 0xFFU);
  const math::MaskRule near_one{{1, 2}, math::threshold_of(1 - 0x1p-34)};
  EXPECT_EQ(near_one.threshold, 1ULL << 32);
  EXPECT_EQ(math::tie_of(near_one), 0xFFFFU);
  EXPECT_EQ(math::exact_keep_bits(near_one, 3), 0U);
}

TEST(MaskRule, ScalesByTheInverseOfTheKeptShare) {
  EXPECT_EQ(math::scale_of(0.75), 4);
  EXPECT_EQ(math::scale_of(1), 0);
}

/// A vector of one lane, and the functions that activations need on it.
template <class T>
struct Lane {
  using value_type = T;
  Lane(T number) : number(number) {}
  T number;

  Lane operator+(Lane other) const { return number + other.number; }
  Lane operator-(Lane other) const { return number - other.number; }
  Lane operator*(Lane other) const { return number * other.number; }
  static Lane divide(Lane a, Lane b) { return a.number / b.number; }
  static Lane fma(Lane a, Lane b, Lane c) { return std::fma(a.number, b.number, c.number); }
  static constexpr bool kBFloat16Output = false;
  static Lane abs(Lane a) { return std::abs(a.number); }
  static Lane exp(Lane a) { return std::exp(a.number); }
  static Lane exp2(Lane a) { return std::exp2(a.number); }
  static Lane erfc(Lane a) { return std::erfc(a.number); }
  static Lane if_positive(Lane z, Lane a, Lane b) { return z.number <= 0 ? b : a; }
};

using Exact = long double;

Exact exact_sigmoid(Exact z) {
  return 1 / (1 + std::exp(-z));
}

struct ActivationRow {
  const char* name;
  Activation activation;
  /// Every activation is z times a gate. This returns the gate and its slope.
  std::array<Exact, 2> (*gate)(Exact z);
};

const Exact kPi = std::acos(-1.0L);

const ActivationRow kActivations[] = {
    {"none", Activation::kNone, [](Exact) { return std::array<Exact, 2>{1, 0}; }},
    {"relu", math::Activations::position_of(math::Relu{}),
     [](Exact z) { return std::array<Exact, 2>{z > 0 ? 1.0L : 0.0L, 0}; }},
    {"gelu", math::Activations::position_of(math::Gelu{}),
     [](Exact z) {
       return std::array{std::erfc(-z / std::sqrt(2.0L)) / 2, std::exp(-z * z / 2) / std::sqrt(2 * kPi)};
     }},
    {"gelu_tanh", math::Activations::position_of(math::GeluTanh{}),
     [](Exact z) {
       const Exact root = std::sqrt(2 / kPi), tanh = std::tanh(root * (z + 0.044715L * z * z * z));
       return std::array{(1 + tanh) / 2, (1 - tanh * tanh) / 2 * root * (1 + 3 * 0.044715L * z * z)};
     }},
    {"silu", math::Activations::position_of(math::Silu{}),
     [](Exact z) { return std::array{exact_sigmoid(z), exact_sigmoid(z) * exact_sigmoid(-z)}; }},
};

template <class T>
class Activations : public testing::Test {
 protected:
  static T value(Activation activation, T z) { return math::activate<Lane<T>, Lane<T>>(activation, z).number; }
  static T slope(Activation activation, T z) {
    return math::activation_gradient<Lane<T>, Lane<T>>(activation, z, 2).number / 2;
  }
};

using ComputeTypes = testing::Types<float, double>;
TYPED_TEST_SUITE(Activations, ComputeTypes, );

TYPED_TEST(Activations, AreWithinAFewRoundingsOfLongDouble) {
  constexpr Exact kEpsilon = std::numeric_limits<TypeParam>::epsilon();
  for (const auto& [name, activation, exact_gate] : kActivations) {
    for (int step = -2000; step <= 2000; ++step) {
      const auto z = static_cast<TypeParam>(std::sinh(step / 300.0));  // dense near 0, and out to 390
      const auto [gate, gate_slope] = exact_gate(z);
      ASSERT_LE(std::abs(this->value(activation, z) - z * gate), 2 * kEpsilon * std::abs(z)) << name << " at " << z;
      ASSERT_LE(std::abs(this->slope(activation, z) - gate - z * gate_slope), 4 * kEpsilon) << name << " at " << z;
    }
  }
}

TYPED_TEST(Activations, PassNaNOn) {
  for (const ActivationRow& row : kActivations) {
    EXPECT_TRUE(std::isnan(this->value(row.activation, NAN))) << row.name;
  }
}

}  // namespace
}  // namespace leanops::test
