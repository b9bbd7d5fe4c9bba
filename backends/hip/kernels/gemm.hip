// A block multiplies 128 rows of one expert's weights, the instruction's A, by a tile of its tokens, B. Each
// of the four waves reads its own pair of weight tiles straight into registers. The tokens are gathered into
// shared memory, which all waves read. The next step's loads are under way while this one is multiplied.
#include "kernels/gemm.h"
#include "kernels/gemm_epilogue.h"
#include "kernels/instructions.h"

namespace hip_backend {

inline constexpr int kGemmWaves = 4;

// kStored is the weights' element in memory.
template <class Mfma, Element kStored, int kTokens>
struct TiledGemm {
  static constexpr int kThreads = kGemmWaves * kWaveLanes;
  static constexpr int kTokenBytes = kStep * Mfma::B::kBits / 8;

  struct Shared {
    // The extra piece spreads the rows over the banks.
    Words<4> tokens[kTokens][kTokenBytes / kPieceBytes + 1];
    WaveExchange exchanges[kGemmWaves];
    // For the epilogue, which reads more arguments than scalar registers hold.
    Gemm gemm;
  };

  Gemm gemm;
};

// A lane's elements of one instruction, kBits wide, from a line whose byte b lies at line + offset(b).
template <class Map, int kBits, class Offset>
DEVICE auto load_fragment(const uint8_t* line, int first_k, Offset offset) {
  constexpr int kRunBytes = Map::kRun * kBits / 8;
  Words<ceil_div(Map::kCount * kBits, 32)> fragment;
#pragma unroll
  for (int run = 0; run < Map::kCount / Map::kRun; ++run) {
    const uint8_t* address =
        line + offset((first_k + Map::k_of(thread_index() % kWaveLanes, run * Map::kRun)) * kBits / 8);
    if constexpr (kRunBytes == 2) {
      fragment.word[0] = *reinterpret_cast<const uint16_t*>(address);
    } else {
      const auto words = *reinterpret_cast<const Words<kRunBytes / 4>*>(address);
#pragma unroll
      for (int i = 0; i < kRunBytes / 4; ++i) fragment.word[run * (kRunBytes / 4) + i] = words.word[i];
    }
  }
  return fragment;
}

struct InRow {
  DEVICE int operator()(int byte) const { return byte; }
};

struct InTile {
  DEVICE int operator()(int byte) const { return offset_in_tile(0, byte); }
};

template <class Mfma, Element kStored, int kTokens>
class TileProduct {
 public:
  DEVICE TileProduct(const Gemm& gemm, const TokenTile& tile, int pair)
      : gemm_(gemm), tile_(tile), pair_(pair) {
    const RowOrder& order = gemm.weights.order;
#pragma unroll
    for (int member = 0; member < 2; ++member) {
      // A wave past the last pair repeats it, since it has its part in the barriers and in gathering the
      // tokens.
      weight_tiles_[member] =
          int64_t{tile.expert} * 2 * order.pairs() + order.tile(smaller(pair, order.pairs() - 1), member);
    }
#pragma unroll
    for (int i = 0; i < kPiecesEach; ++i) gathered_rows_[i] = row_of(piece_index(i) / kRowPieces);
#pragma unroll
    for (int column = 0; column < kColumns; ++column) own_rows_[column] = row_of(own_token(column));
  }

  DEVICE void run() {
    Gemm& arguments = shared_memory<Shared>()->gemm;
    if (thread_index() == 0) arguments = gemm_;
    Loads next = load_step(0);
#pragma unroll 1
    for (int step = 0; step < gemm_.weights.steps; ++step) {
      const Loads loads = next;
      share_tokens(loads);
      if (step + 1 < gemm_.weights.steps) next = load_step(step + 1);
      multiply_step(loads);
      if constexpr (kMayPromote) {
        if (promotes()) promote(loads);
      }
    }
    if (pair_ >= gemm_.weights.order.pairs()) return;
#pragma unroll 1
    for (int token = own_token(0); token < tile_.count; token += kSide) {
      run_epilogue(arguments, route_of(token), tile_.expert, pair_, first_total(0), first_total(1));
      drop_first_column();
    }
  }

 private:
  using Kernel = TiledGemm<Mfma, kStored, kTokens>;
  using Shared = typename Kernel::Shared;
  using A = typename Mfma::A;
  static constexpr int kStoredBits = bits_of(kStored);
  static constexpr bool kWidens = kStored != A::kElement;
  static constexpr bool kMayPromote = kStored == Element::E4m3 || kStored == Element::E4m3Fnuz;
  static constexpr bool kMayHaveMicroScales = kStored == Element::E4m3 || kStored == Element::E2m1;
  static constexpr int kColumns = kTokens / kSide;
  static constexpr int kInstructions = kStep / Mfma::kDepth;
  static constexpr int kRowPieces = Kernel::kTokenBytes / kPieceBytes;
  static constexpr int kPiecesEach = ceil_div(kTokens * kRowPieces, Kernel::kThreads);
  static constexpr uint32_t kUnitScales = kE8m0One * 0x01010101;
  using Stored = Words<ceil_div(A::kCount* kStoredBits, 32)>;

  // What a thread reads for one step. Scales are an fp32, or the e8m0 codes of the step's four blocks.
  struct Loads {
    Stored weights[2][kInstructions];
    Words<4> pieces[kPiecesEach];
    uint32_t weight_scales[2];
    uint32_t token_scales[kColumns];
  };

  DEVICE static int lane() { return thread_index() % kWaveLanes; }
  DEVICE static int own_token(int column) { return column * kSide + line_of(lane()); }
  DEVICE static int piece_index(int i) { return i * Kernel::kThreads + thread_index(); }
  DEVICE static uint32_t scale_code(uint32_t codes, int block) { return codes >> (8 * block) & 0xFF; }
  DEVICE bool promotes() const { return kMayPromote && gemm_.weights.step_scales != nullptr; }

  // Tokens past the tile's end repeat its last one.
  DEVICE int route_of(int token) const {
    const int place = tile_.first + smaller(token, tile_.count - 1);
    return gemm_.schedule.sorted != nullptr ? gemm_.schedule.sorted[place] : place;
  }
  DEVICE int row_of(int token) const { return route_of(token) / gemm_.routes_per_row; }

  DEVICE uint32_t load_weight_scales(int member, int step) const {
    const PackedWeights& weights = gemm_.weights;
    if (promotes()) return as<uint32_t>(weights.step_scales[weight_tiles_[member] * weights.steps + step]);
    if (!kMayHaveMicroScales || weights.micro_scales == nullptr) return kUnitScales;
    const int64_t row = weight_tiles_[member] * kSide + line_of(lane());
    uint32_t codes = 0;
    // The scaled instruction wants one code from each lane, and widening all four.
#pragma unroll
    for (int i = 0; i < (kWidens ? kStep / kMicroBlock : 1); ++i) {
      const int block = kWidens ? i : scale_block(lane());
      const int column = step * (kStep / kMicroBlock) + block;
      codes |= uint32_t{weights.micro_scales[micro_scale_offset(row, column, weights.micro_columns())]}
               << (8 * block);
    }
    return codes;
  }

  DEVICE Loads load_step(int step) const {
    const TokenMatrix& tokens = gemm_.tokens;
    Loads loads;
#pragma unroll
    for (int i = 0; i < kPiecesEach; ++i) {
      const int byte = step * Kernel::kTokenBytes + piece_index(i) % kRowPieces * kPieceBytes;
      loads.pieces[i] =
          *reinterpret_cast<const Words<4>*>(tokens.data + gathered_rows_[i] * tokens.pitch + byte);
    }
#pragma unroll
    for (int member = 0; member < 2; ++member) {
      const uint8_t* line = gemm_.weights.codes + weight_tiles_[member] * kSide * gemm_.weights.row_bytes() +
                            offset_in_tile(line_of(lane()), step * (kStep * kStoredBits / 8));
#pragma unroll
      for (int i = 0; i < kInstructions; ++i)
        loads.weights[member][i] = load_fragment<A, kStoredBits>(line, i * Mfma::kDepth, InTile{});
      loads.weight_scales[member] = load_weight_scales(member, step);
    }
#pragma unroll
    for (int column = 0; column < kColumns; ++column) {
      const bool scaled = (kMayPromote || Mfma::kScaled) && tokens.step_scales != nullptr;
      loads.token_scales[column] =
          scaled ? tokens.step_scales[int64_t{own_rows_[column]} * tokens.steps + step] : kUnitScales;
    }
    return loads;
  }

  DEVICE static void share_tokens(const Loads& loads) {
    // Other threads may still be reading the last step.
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kPiecesEach; ++i) {
      const int piece = piece_index(i);
      if (piece >= kTokens * kRowPieces) continue;
      Words<4>& shared = shared_memory<Shared>()->tokens[piece / kRowPieces][piece % kRowPieces];
      // Copied as a whole, a piece would go through scratch memory.
#pragma unroll
      for (int word = 0; word < 4; ++word) shared.word[word] = loads.pieces[i].word[word];
    }
    __syncthreads();
  }

  DEVICE static typename A::Registers to_operand(const Stored& stored, uint32_t scale) {
    if constexpr (kWidens) {
      typename A::Registers wide{};
#pragma unroll
      for (int i = 0; i < A::kCount; ++i) {
        const float value = decode<kStored>(stored.template field<kStoredBits>(i)) * decode_e8m0(scale);
        wide.template set_field<16>(i, encode<A::kElement>(value));
      }
      return wide;
    } else {
      return stored;
    }
  }

  DEVICE uint32_t micro_scale(uint32_t scales, int block) const {
    return promotes() ? kE8m0One : scale_code(scales, block);
  }

  // In ascending k, as the profile says.
  DEVICE void multiply_step(const Loads& loads) {
    Shared& shared = *shared_memory<Shared>();
#pragma unroll
    for (int i = 0; i < kInstructions; ++i) {
      const int block = Mfma::kScaled ? scale_block(lane()) : i * Mfma::kDepth / kMicroBlock;
      typename Mfma::Operands operands[2];
#pragma unroll
      for (int member = 0; member < 2; ++member) {
        operands[member].a_scale = micro_scale(loads.weight_scales[member], block);
        operands[member].a = to_operand(loads.weights[member][i], operands[member].a_scale);
      }
#pragma unroll
      for (int column = 0; column < kColumns; ++column) {
        const auto* line = reinterpret_cast<const uint8_t*>(shared.tokens[own_token(column)]);
        const auto b = load_fragment<typename Mfma::B, Mfma::B::kBits>(line, i * Mfma::kDepth, InRow{});
#pragma unroll
        for (int member = 0; member < 2; ++member) {
          operands[member].b = b;
          operands[member].b_scale = micro_scale(loads.token_scales[column], block);
          chains_[member][column] =
              multiply<Mfma>(operands[member], chains_[member][column], tile_.count - column * kSide,
                             shared.exchanges[thread_index() / kWaveLanes]);
        }
      }
    }
  }

  // Under fp32 block scales, each step is a chain of its own.
  DEVICE void promote(const Loads& loads) {
#pragma unroll
    for (int member = 0; member < 2; ++member) {
#pragma unroll
      for (int column = 0; column < kColumns; ++column) {
        const float scale = as<float>(loads.token_scales[column]) * as<float>(loads.weight_scales[member]);
#pragma unroll
        for (int i = 0; i < kLaneResults; ++i) {
          float& sum = promoted_[member][column].value[i];
          sum = fmaf(chains_[member][column].value[i], scale, sum);
        }
        chains_[member][column] = {};
      }
    }
  }

  DEVICE Results<float> first_total(int member) const {
    Results<float> sums;
#pragma unroll
    for (int i = 0; i < kLaneResults; ++i) {
      const float chain = 0.0F + static_cast<float>(chains_[member][0].value[i]);
      const float promoted = promoted_[member][0].value[i];
      sums.value[i] = promotes() ? promoted : chain;
    }
    return sums;
  }

  // Registers cannot be indexed, and the epilogue is too long to unroll.
  DEVICE void drop_first_column() {
#pragma unroll
    for (int member = 0; member < 2; ++member) {
#pragma unroll
      for (int column = 1; column < kColumns; ++column) {
        chains_[member][column - 1] = chains_[member][column];
        promoted_[member][column - 1] = promoted_[member][column];
      }
    }
  }

  const Gemm& gemm_;
  const TokenTile tile_;
  const int pair_;
  int64_t weight_tiles_[2];  // over all experts
  int gathered_rows_[kPiecesEach];
  int own_rows_[kColumns];
  typename Mfma::Sums chains_[2][kColumns] = {};
  Results<float> promoted_[2][kColumns] = {};
};

template <class Mfma, Element kStored, int kTokens>
DEVICE void run_job(const TiledGemm<Mfma, kStored, kTokens>& kernel, int64_t job) {
  if constexpr (is_compiled_for(Mfma::kTarget)) {
    const Gemm& gemm = kernel.gemm;
    const int groups = ceil_div(gemm.weights.order.pairs(), kGemmWaves);
    const TokenTile tile = gemm.schedule.tile(static_cast<int>(job / groups), gemm.routes.count);
    if (tile.count == 0) return;
    const int pair = static_cast<int>(job % groups) * kGemmWaves + thread_index() / kWaveLanes;
    TileProduct<Mfma, kStored, kTokens>(gemm, tile, pair).run();
  }
}

template <class Kernel>
void launch_tiles(const Gemm& gemm, hipStream_t stream) {
  const int64_t jobs = int64_t{gemm.schedule.most_tiles} * ceil_div(gemm.weights.order.pairs(), kGemmWaves);
  launch_jobs(Kernel{gemm}, jobs, sizeof(typename Kernel::Shared), stream);
}

template <Target kTarget, Element kStored, Element kA = kStored, Element kB = kA>
bool launch_if_it_fits(const Gemm& gemm, hipStream_t stream) {
  if (gemm.target != kTarget || gemm.weights.element != kStored || gemm.operand != kA ||
      gemm.tokens.element != kB)
    return false;
  using Mfma = Instruction<kTarget, kA, kB>;
  if (gemm.schedule.tile_size == kFewTokens) {
    launch_tiles<TiledGemm<Mfma, kStored, kFewTokens>>(gemm, stream);
  } else {
    launch_tiles<TiledGemm<Mfma, kStored, kManyTokens>>(gemm, stream);
  }
  return true;
}

// On a 16-bit instruction: its own weights, and those that the target cannot multiply as they are.
template <Element kDtype>
bool launch_if_16_bit(const Gemm& gemm, hipStream_t stream) {
  return launch_if_it_fits<Target::Gfx942, kDtype>(gemm, stream) ||
         launch_if_it_fits<Target::Gfx942, Element::E4m3, kDtype>(gemm, stream) ||
         launch_if_it_fits<Target::Gfx942, Element::E2m1, kDtype>(gemm, stream) ||
         launch_if_it_fits<Target::Gfx950, kDtype>(gemm, stream) ||
         launch_if_it_fits<Target::Gfx950, Element::E4m3Fnuz, kDtype>(gemm, stream) ||
         launch_if_it_fits<Target::Gfx950, Element::E2m1, kDtype>(gemm, stream);
}

void launch(const Gemm& gemm, hipStream_t stream) {
  const bool launched =
      launch_if_16_bit<Element::Bf16>(gemm, stream) || launch_if_16_bit<Element::Fp16>(gemm, stream) ||
      launch_if_it_fits<Target::Gfx942, Element::E4m3Fnuz>(gemm, stream) ||
      launch_if_it_fits<Target::Gfx942, Element::Int8>(gemm, stream) ||
      launch_if_it_fits<Target::Gfx950, Element::Int8>(gemm, stream) ||
      launch_if_it_fits<Target::Gfx950, Element::E4m3>(gemm, stream) ||
      launch_if_it_fits<Target::Gfx950, Element::E2m1>(gemm, stream) ||
      launch_if_it_fits<Target::Gfx950, Element::E2m1, Element::E2m1, Element::E4m3>(gemm, stream);
  if (!launched) throw std::logic_error("no GEMM kernel takes these operands");
}

}  // namespace hip_backend
