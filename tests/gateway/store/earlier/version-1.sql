-- A dump of a file that a server of this version wrote. version-1.json has that server's answers.
PRAGMA application_id = 1802793846;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE items (key BLOB PRIMARY KEY, previous BLOB REFERENCES items (key), body TEXT NOT NULL);
CREATE TABLE records (
            position INTEGER PRIMARY KEY,
            id TEXT NOT NULL UNIQUE,
            kind TEXT NOT NULL,
            parent TEXT REFERENCES records (id) ON DELETE CASCADE,
            run TEXT,
            body TEXT NOT NULL
        );
INSERT INTO "records" VALUES(1798769301311302,'chat_aaaaaaaaaaaaaaaaaaaaaaaaaaaaaa/z','conversation.message','chat_aaaaaaaaaaaaaaaaaaaaaaaaaaaaaa',NULL,'{"id":"chat_aaaaaaaaaaaaaaaaaaaaaaaaaaaaaa/z","object":"conversation.message","created_at":1798769301,"message":{"role":"user","content":"key-ada asks \"why?\" \\ \u0000 \u00e9 \ud83c\udf0d\nSecond line","reasoning":"","figures":{}}}');
INSERT INTO "records" VALUES(1798769301341181,'chat_bbbbbbbbbbbbbbbbbbbbbbbbbbbbbb/z','conversation.message','chat_bbbbbbbbbbbbbbbbbbbbbbbbbbbbbb',NULL,'{"id":"chat_bbbbbbbbbbbbbbbbbbbbbbbbbbbbbb/z","object":"conversation.message","created_at":1798769301,"message":{"role":"user","content":"Another chat","reasoning":"","figures":{}}}');
INSERT INTO "records" VALUES(1798769301341207,'chat_bbbbbbbbbbbbbbbbbbbbbbbbbbbbbb','conversation',NULL,NULL,'{"id":"chat_bbbbbbbbbbbbbbbbbbbbbbbbbbbbbb","object":"conversation","created_at":1798769301,"title":"Another chat","updated_at":1798769301}');
INSERT INTO "records" VALUES(1798769301405469,'chat_aaaaaaaaaaaaaaaaaaaaaaaaaaaaaa/y','conversation.dropped','chat_aaaaaaaaaaaaaaaaaaaaaaaaaaaaaa',NULL,'{"id":"chat_aaaaaaaaaaaaaaaaaaaaaaaaaaaaaa/y","object":"conversation.dropped","created_at":1798769301}');
INSERT INTO "records" VALUES(1798769301405569,'chat_aaaaaaaaaaaaaaaaaaaaaaaaaaaaaa/key-ada','conversation.message','chat_aaaaaaaaaaaaaaaaaaaaaaaaaaaaaa',NULL,'{"id":"chat_aaaaaaaaaaaaaaaaaaaaaaaaaaaaaa/key-ada","object":"conversation.message","created_at":1798769301,"message":{"role":"assistant","content":"Because.","reasoning":"Hm.","figures":{"tokens_per_second":9.123456789012344,"tokens":3}}}');
INSERT INTO "records" VALUES(1798769301622902,'chat_aaaaaaaaaaaaaaaaaaaaaaaaaaaaaa/b','conversation.message','chat_aaaaaaaaaaaaaaaaaaaaaaaaaaaaaa',NULL,'{"id":"chat_aaaaaaaaaaaaaaaaaaaaaaaaaaaaaa/b","object":"conversation.message","created_at":1798769301,"message":{"role":"user","content":"And?","reasoning":"","figures":{}}}');
INSERT INTO "records" VALUES(1798769301622975,'chat_aaaaaaaaaaaaaaaaaaaaaaaaaaaaaa/a','conversation.message','chat_aaaaaaaaaaaaaaaaaaaaaaaaaaaaaa',NULL,'{"id":"chat_aaaaaaaaaaaaaaaaaaaaaaaaaaaaaa/a","object":"conversation.message","created_at":1798769301,"message":{"role":"assistant","content":"That is all.","reasoning":"","figures":{}}}');
INSERT INTO "records" VALUES(1798769301622992,'chat_aaaaaaaaaaaaaaaaaaaaaaaaaaaaaa','conversation',NULL,NULL,'{"id":"chat_aaaaaaaaaaaaaaaaaaaaaaaaaaaaaa","object":"conversation","created_at":1798769301,"title":"key-ada asks \"why?\" \\ \u0000 \u00e9 \ud83c\udf0d","updated_at":1798769301}');
INSERT INTO "records" VALUES(1798769301654092,'chat_eeeeeeeeeeeeeeeeeeeeeeeeeeeeee','conversation',NULL,NULL,'{"id":"chat_eeeeeeeeeeeeeeeeeeeeeeeeeeeeee","object":"conversation","created_at":1798769301,"title":"Empty","updated_at":1798769301}');
INSERT INTO "records" VALUES(1798769301708567,'deleted/chat_cccccccccccccccccccccccccccccc','conversation.deleted',NULL,NULL,'{"id":"deleted/chat_cccccccccccccccccccccccccccccc","object":"conversation.deleted","created_at":1798769301}');
CREATE TABLE responses (
            id TEXT PRIMARY KEY,
            expires_at REAL NOT NULL,
            last_item BLOB REFERENCES items (key),
            num_inputs INTEGER NOT NULL,
            body TEXT NOT NULL
        );
CREATE INDEX records_by_parent ON records (parent, kind);
CREATE INDEX items_by_previous ON items (previous);
CREATE INDEX responses_by_expiry ON responses (expires_at);
CREATE INDEX responses_by_last_item ON responses (last_item);
COMMIT;
