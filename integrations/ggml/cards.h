/* Which GPUs are the plug-in's: those that the user has left visible to llama.cpp. It takes them
 * from llama.cpp's own back ends. */
#ifndef PLUGIN_CARDS_H
#define PLUGIN_CARDS_H

#include "common/device.h"

/* A card's place in the user's list of visible ones: 0 if there is no list, and HIDDEN
 * if it is not in it. */
enum { HIDDEN = -1 };
int visible_position(const pm_device_info *card);

/* Takes the cards of these devices from other back ends. `are_named` is false if they are
 * all the cards that the user has left visible. */
void take_over_cards(device *devices, size_t count, bool are_named);

#endif
