#pragma once

#include <variant>

#include "ops/assemble.hpp"
#include "ops/cache.hpp"
#include "ops/index.hpp"
#include "ops/ledger.hpp"
#include "ops/rows.hpp"
#include "ops/update.hpp"

namespace rowstow::ops {

/// Everything that a device can launch. One launch serves all of a rank's tables.
struct Operation {
  std::variant<Concatenate, CheckOffsets, CountIds, RouteIds, MeasurePieces, MeasureArrivals,
               PlaceParcels, Judge, Scan, DescribeIds, Deduplicate, TallyRuns, Foresee, Probe,
               Reserve, MoveLines, FindLines, FillLate, PointAtLines, PlaceInMatrix, PlaceFeatures,
               PlaceSegments, Pool, Gather, MergeBags, MergeSequences, WeighGradients,
               MergeWeightGradients, SumGroups, FindOverflow, AdoptOverflow, DecideSkip,
               PrepareRates, Update, SumSlices, Initialise, TransferRows, Checksum, StartLedger,
               MapPositions, MapIds, CountShared, AddUp, Reassign, DropLines, RenewRows, ListScores>
      value;
};

}  // namespace rowstow::ops
