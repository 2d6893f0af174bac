// The part of Queues that paces a generation: a step at a time, until it ends or must pause.

#include <algorithm>
#include <iterator>
#include <utility>

#include "server/core/scheduling/checks.h"
#include "server/core/scheduling/queues.h"

namespace rondo {

void Queues::StartGenerator(Session& session, std::unique_ptr<Generator> generator) {
  session.generator = std::move(generator);
  generating_.PushBack(session.generating);
  context_.MarkDirty(session);
}

void Queues::ResumeGenerator(Session& session, const GenerateCall& call) {
  const Generation& generation = *session.record.generation;
  GenerateSettings settings = call.settings;
  settings.seed = generation.seed;  // It may have been picked at random.
  StartGenerator(session,
                 std::make_unique<Generator>(call.prompt, std::move(settings), context_.now));
  session.generator->Resume(generation);
  if (!context_.ModelOf(session).speculation) return;
  if (session.recent_ids.empty()) {
    session.recent_ids = call.settings.prompt;
    for (const SampledToken& token : generation.tokens) session.recent_ids.push_back(token.id);
  }
  session.generator->LookUpIn(session.recent_ids);
}

void Queues::RememberIds(Session& session, std::span<const int32_t> ids, int64_t rewind) {
  std::vector<int32_t>& recent = session.recent_ids;
  recent.resize(std::max<int64_t>(std::ssize(recent) - rewind, 0));
  ids = ids.last(std::min(ids.size(), PromptLookup::kMaxContext));
  recent.insert(recent.end(), ids.begin(), ids.end());
  if (recent.size() > 2 * PromptLookup::kMaxContext) {
    recent.erase(recent.begin(), recent.end() - PromptLookup::kMaxContext);
  }
}

Speculation* Queues::SpeculationOf(const Session& session) {
  return context_.ModelOf(session).speculation ? &speculation_[session.key.model] : nullptr;
}

bool Queues::RunsLastStep(Session& session) {
  const Step* step = session.front<Step>();
  return step != nullptr && step->tokens() == 1 &&
         (session.generator == nullptr || session.generator->IsAtLastStep());
}

// Nothing settles a session while it keeps running ahead. So this fails whenever AdvanceGenerator
// might do anything but queue the step.
bool Queues::PrepareStepAhead(Session& session) {
  const Step* step = session.front<Step>();
  if (step == nullptr || step->tokens() != 1 || session.queue.size() > 1) return false;
  Generator& generator = *session.generator;
  const ModelPlan& model = context_.ModelOf(session);
  const auto length = static_cast<int64_t>(session.position + 2);
  if (length >= model.max_context_tokens || generator.calls() > 1 ||
      generator.WhyAbandoned(context_.now) || WhyInterrupted(session) ||
      !generator.MayRunAhead(SpeculationOf(session), context_.limits.max_unsent_tokens)) {
    return false;
  }
  return sessions_.ChargePagesAtOnce(session, model.PagesAt(Position{} + length).held) &&
         store_.AcquireAhead(session, length);
}

// A generation without a session has now reported the token, and need not wait to end on it.
void Queues::PassDrawAhead(Session& session, int32_t id) {
  std::get<Step>(*std::next(session.queue.begin())).ids = {id};
  if (session.record.generation->finish != FinishReason::kUnfinished) {
    EndGenerator(session, std::nullopt);
  }
}

void Queues::CommitStep(Session& session, const ScoredToken* draws) {
  const Step& step = *session.front<Step>();
  const int64_t ran = std::ssize(step.ids);
  if (session.generator == nullptr || (ran > 0 && step.ids.front() == kNoToken)) {
    Remove(session, session.queue.begin());  // It ran ahead, and the generation had ended.
    return;
  }
  const int64_t kept =
      session.generator->Take(step.ids, draws, *session.record.generation, context_.now);
  if (ran > 0) {
    session.position = session.position + kept;
    session.rewindable_tokens = 0;
    Commit(session, ran, /*rewind=*/0);
    if (kept < ran) Commit(session, /*tokens=*/0, /*rewind=*/ran - kept);
  }
  if (ran > 0 && context_.ModelOf(session).speculation) {
    RememberIds(session, std::span(step.ids).first(kept), /*rewind=*/0);
    speculation_[session.key.model].NoteStep(static_cast<int>(ran - 1), static_cast<int>(kept - 1),
                                             step.head_guesses > 0);
  }
  if (session.running > 0) PassDrawAhead(session, draws->token.id);
  Remove(session, session.queue.begin());
}

void Queues::AdvanceGenerator(Session& session) {
  Generator* generator = session.generator.get();
  if (generator == nullptr || !generator->started()) return;
  Generation& generation = *session.record.generation;
  if (generation.finish == FinishReason::kUnfinished &&
      CheckContext(context_.ModelOf(session), generation.end(), 1)) {
    generation.finish = FinishReason::kContextFull;
    store_.files().MarkChanged(session);
  }
  if (generation.finish != FinishReason::kUnfinished) return EndGenerator(session, std::nullopt);

  std::optional<Refusal> why = context_.failure;
  if (!why) why = generator->WhyAbandoned(context_.now);
  if (!why) why = WhyInterrupted(session);
  if (why) {
    if (session.front<Step>()) Remove(session, session.queue.begin());
    return EndGenerator(session, std::move(why));
  }

  if (generator->calls() > 1) generator->EndAbandonedCalls(session.MakeAnswer(), context_.now);
  // A paused generation has nothing queued, so its session can be moved, saved or expired.
  if (session.queue.empty() &&
      generator->HasReader(context_.limits.max_unsent_tokens, context_.now)) {
    const ModelPlan& model = context_.ModelOf(session);
    const int64_t room = !model.has_context_limit()
                             ? model.max_context_tokens
                             : model.max_context_tokens - static_cast<int64_t>(session.position);
    Push(session, generator->NextStep(SpeculationOf(session), room));
  }
}

void Queues::EndGenerator(Session& session, std::optional<Refusal> refusal) {
  const std::unique_ptr<Generator> generator = std::move(session.generator);
  session.generating.Unlink();
  if (session.is_sessionless() && session.live) Retire(session, std::nullopt, /*keep_file=*/false);
  if (refusal) return generator->End(session.MakeAnswer(std::move(refusal)));
  generator->Finish(*session.record.generation);
}

}  // namespace rondo
