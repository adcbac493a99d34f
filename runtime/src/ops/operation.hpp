#pragma once

#include <variant>

#include "ops/cache.hpp"
#include "ops/changes.hpp"
#include "ops/deduplicate.hpp"
#include "ops/keys.hpp"
#include "ops/output_dist.hpp"
#include "ops/remap.hpp"
#include "ops/rows.hpp"
#include "ops/rows_exchange.hpp"
#include "ops/update.hpp"

namespace rowstow::ops {

/// Everything that a device can launch. One launch serves all of a rank's tables.
struct Operation {
  std::variant<Concatenate, CheckOffsets, CountIds, RouteIds, MeasureSendSplits, MeasureRecvSplits,
               PlacePayloads, Seal, Scan, DescribeIds, Deduplicate, CountRuns, CountSources,
               KeyByRelay, SumScores, StartLists, FillLists, MeasureLists, DescribeListed,
               CountRequests, PlaceCounts, WriteRequests, PointAtKeptRows, CollectRows,
               SendGradients, ReadScales, MarkLookahead, Probe, Reserve, MoveLines, FindLines,
               FillLate, PointAtLines, PlaceInMatrix, PlaceFeatures, PlaceSegments, SumBagGroups,
               Pool, Gather, MergeBags, MergeSequences, WeighGradients, MergeWeightGradients,
               SumGroups, FindOverflow, AdoptOverflow, DecideSkip, PrepareRates, Update, SumSlices,
               MarkUpdated, Initialise, TransferRows, Checksum, StartRemap, MapPositions, MapIds,
               CountShared, CountReassigned, AddUp, Reassign, DropLines, RenewRows, ListScores,
               ClaimKeys, NumberKeys, FindKeys, ShareKeys, FindSharedKeys, ListNewKeys, AdmitKeys,
               MapNewKeys, RenewKeyRows, UndoKeyChanges, UndoTouches, FindKeyRows, StartKeyRows>
      value;
};

}  // namespace rowstow::ops
