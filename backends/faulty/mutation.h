// One small change to one step of the layer.
#pragma once

#include <cstdint>

namespace moecheck::faulty {

enum class Site : uint8_t {
  X,
  XCodes,
  XScales,
  W13Codes,
  W13Scales,
  Gemm1,
  Gate,
  H,
  HCodes,
  HScales,
  W2Codes,
  W2Scales,
  Gemm2,
  RouterWeight,
  Term,
  Out
};

enum class Change : uint8_t {
  // These change values, and some of them scales too.
  Gain,      // times 1.01
  Truncate,  // to the layer's dtype
  Coarse,    // rounded to two bits fewer than the dtype has
  Offset,    // plus 1% of the row's RMS
  LastZero,  // the last of each row
  // These change codes.
  LowBit,     // cleared
  Flush,      // those below the smallest normal one are zero
  Clip,       // the largest magnitudes are one step smaller
  RoundDown,  // by the quantizer
  RoundUp,
  // These change scales.
  NextRow,    // each row has the next one's
  LastBlock,  // a row's last block has the one before it's
};

struct Mutation {
  Site site = Site::X;
  Change change = Change::Gain;
};

}  // namespace moecheck::faulty
