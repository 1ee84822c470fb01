// How each target's kernels divide their work. A library is built for one of these.
//
// kLanes         work-items in a sub-group; every kernel is pinned to its size
// kSubGroups     sub-groups in a work-group
// kRun           neighbouring values that a work-item takes from a stream at a time
// kStretch       values of a stream that one sub-group works through
// kNarrowRows    rows of a weight that a sub-group multiplies by a small batch
// kNarrowBytes   bytes that a work-item takes from such a row at a time
// kNarrowTile    rows of a batch beyond one that a sub-group takes at a time
// kNarrowBatch   the largest batch that counts as small
// kLanesAreWords whether a sub-group loads quickly only where its lanes take neighbouring words
// kBusySubGroups as many sub-groups as keep a large device busy
#pragma once

#include <cstdint>

namespace nybble {

// A sub-group is a vector register, so its lanes must read neighbouring words, and barriers are
// dear.
struct CpuShape {
    static constexpr int kLanes = 16, kSubGroups = 1, kRun = 2, kStretch = 16384;
    static constexpr int kNarrowRows = 4, kNarrowBytes = 4, kNarrowTile = 4, kBusySubGroups = 1;
    static constexpr int64_t kNarrowBatch = INT64_MAX;
    static constexpr bool kLanesAreWords = true;
};

// Every Intel GPU has sub-groups of 16, and at that size twice the registers a lane as at 32.
struct IntelShape {
    static constexpr int kLanes = 16, kSubGroups = 8, kRun = 8, kStretch = 1024;
    static constexpr int kNarrowRows = 2, kNarrowBytes = 8, kNarrowTile = 2, kBusySubGroups = 2048;
    static constexpr int64_t kNarrowBatch = 16;
    static constexpr bool kLanesAreWords = false;
};

struct NvidiaShape {
    static constexpr int kLanes = 32, kSubGroups = 4, kRun = 8, kStretch = 2048;
    static constexpr int kNarrowRows = 4, kNarrowBytes = 16, kNarrowTile = 4, kBusySubGroups = 4096;
    static constexpr int64_t kNarrowBatch = 16;
    static constexpr bool kLanesAreWords = false;
};

using Shape = NYBBLE_SHAPE;

constexpr int kLanes = Shape::kLanes, kRun = Shape::kRun;
constexpr int kGroupSize = kLanes * Shape::kSubGroups;
// The values that a sub-group takes from a stream at a time.
constexpr int kStep = kLanes * kRun;

}  // namespace nybble
