// The reasons for a refusal, for the server and the C++ client alike: one row for each value of
// rondo.v1.Reason, in its order. rondo/v1/rondo.proto explains them.
//
// The columns are the enumerator, the name in logs and metrics, the absl::StatusCode, and what a
// client makes of it:
//
//   kFinal      The server's answer to this request, and to any earlier attempt at it.
//   kUndecided  An earlier attempt that got no answer may still have committed.
//   kTransient  The same, and the request is worth sending again.
#pragma once

#define RONDO_REASONS(ROW)                                                   \
  ROW(kBadRequest, "bad_request", kInvalidArgument, kFinal)                  \
  ROW(kBadTensor, "bad_tensor", kInvalidArgument, kFinal)                    \
  ROW(kBadValue, "bad_value", kInvalidArgument, kFinal)                      \
  ROW(kTooLarge, "too_large", kInvalidArgument, kFinal)                      \
  ROW(kUnknownModel, "unknown_model", kNotFound, kFinal)                     \
  ROW(kUnknownSession, "unknown_session", kNotFound, kFinal)                 \
  ROW(kSessionClosed, "session_closed", kNotFound, kFinal)                   \
  ROW(kSessionExpired, "session_expired", kNotFound, kFinal)                 \
  ROW(kSessionExists, "session_exists", kAlreadyExists, kFinal)              \
  ROW(kReplyLost, "reply_lost", kAlreadyExists, kFinal)                      \
  ROW(kWrongPosition, "wrong_position", kFailedPrecondition, kFinal)         \
  ROW(kWrongEpoch, "wrong_epoch", kFailedPrecondition, kFinal)               \
  ROW(kEarlierAppendFailed, "earlier_append_failed", kAborted, kFinal)       \
  ROW(kPoolFull, "pool_full", kResourceExhausted, kFinal)                    \
  ROW(kOverloaded, "overloaded", kResourceExhausted, kTransient)             \
  ROW(kCancelled, "cancelled", kCancelled, kUndecided)                       \
  ROW(kDeadlineExceeded, "deadline_exceeded", kDeadlineExceeded, kUndecided) \
  ROW(kShuttingDown, "shutting_down", kUnavailable, kTransient)              \
  ROW(kDeviceFailed, "device_failed", kInternal, kFinal)                     \
  ROW(kBeyondDraft, "beyond_draft", kFailedPrecondition, kFinal)             \
  ROW(kGenerating, "generating", kFailedPrecondition, kFinal)                \
  ROW(kBadSnapshot, "bad_snapshot", kInvalidArgument, kFinal)                \
  ROW(kForeignSnapshot, "foreign_snapshot", kInvalidArgument, kFinal)        \
  ROW(kNewerSnapshot, "newer_snapshot", kInvalidArgument, kFinal)            \
  ROW(kRolledBack, "rolled_back", kFailedPrecondition, kFinal)               \
  ROW(kSessionLost, "session_lost", kDataLoss, kFinal)                       \
  ROW(kDiskFailed, "disk_failed", kInternal, kFinal)                         \
  ROW(kNoStateDir, "no_state_dir", kFailedPrecondition, kFinal)              \
  ROW(kQuotaExceeded, "quota_exceeded", kResourceExhausted, kFinal)          \
  ROW(kUnauthenticated, "unauthenticated", kUnauthenticated, kUndecided)     \
  ROW(kSessionUnavailable, "session_unavailable", kUnavailable, kTransient)  \
  ROW(kUnknownRegion, "unknown_region", kFailedPrecondition, kFinal)         \
  ROW(kContextFull, "context_full", kOutOfRange, kFinal)                     \
  ROW(kNotFinite, "not_finite", kOutOfRange, kFinal)
