// The simulation's clients that import and export states, a part at a time.

#include <algorithm>
#include <iterator>
#include <span>

#include "gtest/gtest.h"
#include "tests/server/simulation.h"

namespace rondo::test {

void Simulation::SendPart(Upload& upload) {
  const Creation& creation = upload.creation;
  const auto make = [&] {
    return Import{
        .session = creation.session,
        .request_id = creation.request_id,
        .position = creation.position,
        .pages = {.first = upload.next_page, .count = rig_.HasPages(creation.session) ? 1 : 0},
        .upload = upload.id};
  };
  upload.part = rig_.SubmitImport(make(), creation.state);
  oracle_.Imported(make(), creation.state, upload.part);
  ++upload.next_page;
}

bool Simulation::Continue(Upload& upload) {
  const Creation& creation = upload.creation;
  const std::optional<Answer>& answer = upload.part->answer;
  if (Chance(10) ||
      (answer &&
       (answer->refusal ||
        upload.next_page >= rig_.ModelOf(creation.session).PagesAt(creation.position).held))) {
    Abort(upload);
    return true;
  }
  if (answer) SendPart(upload);
  return false;
}

void Simulation::Abort(const Upload& upload) {
  const AbortImport request{.session = upload.creation.session, .upload = upload.id};
  rig_.scheduler().Submit(request, rig_.now);
  oracle_.Aborted(request);
  oracle_.Check();
}

// Whatever the session has done meanwhile, the parts must make up the state of the first.
bool Simulation::Continue(Download& download) {
  if (!download.part->answer) return false;
  if (download.part->answer->refusal) return true;
  Words& rows = download.sealed_rows;
  if (download.part != download.first_part) {
    std::ranges::copy(download.part->rows, std::back_inserter(rows));
  }
  const Answer& first = *download.first_part->answer;
  const int64_t page = std::ssize(rows) / kPageTokens;
  const ModelPlan& model = rig_.ModelOf(download.session);
  if (page < model.PagesAt(first.position, first.rewindable_tokens).sealed) {
    download.part = rig_.SubmitExport(download.session, {.pages = {page, 1}, .epoch = first.epoch});
    return false;
  }
  if (page > 0) ++tally_["export in parts"];
  std::ranges::copy(download.first_part->rows, std::back_inserter(rows));
  EXPECT_EQ(SumOf(std::span(rows).first(Number(first.position))), download.first_part->state);
  return true;
}

void Simulation::ContinueAnyTransfer() {
  const auto continue_one = [this](auto& transfers) {
    if (transfers.empty()) return;
    const auto transfer = transfers.begin() + Below(transfers.size());
    if (Continue(*transfer)) transfers.erase(transfer);
    oracle_.Check();
  };
  continue_one(uploads_);
  continue_one(downloads_);
}

}  // namespace rondo::test
