// Lets a command stop at a point of its choosing, where nothing is lost.
#pragma once

namespace rondo::command {

// From now on, a first SIGINT or SIGTERM only makes Interrupted true. A second ends the process.
// SIGHUP does the same as the first, unless it is ignored, as under nohup. A closed pipe only makes
// writes fail.
void CatchInterrupts();

// For any thread.
bool Interrupted();

}  // namespace rondo::command
