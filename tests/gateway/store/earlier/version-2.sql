-- A dump of a file that a server of this version wrote. version-2.json has that server's answers.
PRAGMA application_id = 1802793846;
PRAGMA user_version = 2;
BEGIN TRANSACTION;
CREATE TABLE items (key BLOB PRIMARY KEY, previous BLOB REFERENCES items (key), body TEXT NOT NULL);
CREATE TABLE records (
            position INTEGER PRIMARY KEY,
            id TEXT NOT NULL,
            owner TEXT NOT NULL,
            kind TEXT NOT NULL,
            parent TEXT,
            run TEXT,
            body TEXT NOT NULL,
            UNIQUE (id, owner),
            FOREIGN KEY (parent, owner) REFERENCES records (id, owner) ON DELETE CASCADE
        );
INSERT INTO "records" VALUES(1798769314907823,'chat_aaaaaaaaaaaaaaaaaaaaaaaaaaaaaa/z','name:ada','conversation.message','chat_aaaaaaaaaaaaaaaaaaaaaaaaaaaaaa',NULL,'{"id":"chat_aaaaaaaaaaaaaaaaaaaaaaaaaaaaaa/z","object":"conversation.message","created_at":1798769314,"message":{"role":"user","content":"key-ada asks \"why?\" \\ \u0000 \u00e9 \ud83c\udf0d\nSecond line","reasoning":"","figures":{}}}');
INSERT INTO "records" VALUES(1798769314947002,'chat_bbbbbbbbbbbbbbbbbbbbbbbbbbbbbb/z','name:ada','conversation.message','chat_bbbbbbbbbbbbbbbbbbbbbbbbbbbbbb',NULL,'{"id":"chat_bbbbbbbbbbbbbbbbbbbbbbbbbbbbbb/z","object":"conversation.message","created_at":1798769314,"message":{"role":"user","content":"Another chat","reasoning":"","figures":{}}}');
INSERT INTO "records" VALUES(1798769314947018,'chat_bbbbbbbbbbbbbbbbbbbbbbbbbbbbbb','name:ada','conversation',NULL,NULL,'{"id":"chat_bbbbbbbbbbbbbbbbbbbbbbbbbbbbbb","object":"conversation","created_at":1798769314,"title":"Another chat","updated_at":1798769314}');
INSERT INTO "records" VALUES(1798769314988152,'chat_aaaaaaaaaaaaaaaaaaaaaaaaaaaaaa/y','name:ada','conversation.dropped','chat_aaaaaaaaaaaaaaaaaaaaaaaaaaaaaa',NULL,'{"id":"chat_aaaaaaaaaaaaaaaaaaaaaaaaaaaaaa/y","object":"conversation.dropped","created_at":1798769314}');
INSERT INTO "records" VALUES(1798769314988228,'chat_aaaaaaaaaaaaaaaaaaaaaaaaaaaaaa/key-ada','name:ada','conversation.message','chat_aaaaaaaaaaaaaaaaaaaaaaaaaaaaaa',NULL,'{"id":"chat_aaaaaaaaaaaaaaaaaaaaaaaaaaaaaa/key-ada","object":"conversation.message","created_at":1798769314,"message":{"role":"assistant","content":"Because.","reasoning":"Hm.","figures":{"tokens_per_second":9.123456789012344,"tokens":3}}}');
INSERT INTO "records" VALUES(1798769315011323,'chat_aaaaaaaaaaaaaaaaaaaaaaaaaaaaaa/b','name:ada','conversation.message','chat_aaaaaaaaaaaaaaaaaaaaaaaaaaaaaa',NULL,'{"id":"chat_aaaaaaaaaaaaaaaaaaaaaaaaaaaaaa/b","object":"conversation.message","created_at":1798769315,"message":{"role":"user","content":"And?","reasoning":"","figures":{}}}');
INSERT INTO "records" VALUES(1798769315011389,'chat_aaaaaaaaaaaaaaaaaaaaaaaaaaaaaa/a','name:ada','conversation.message','chat_aaaaaaaaaaaaaaaaaaaaaaaaaaaaaa',NULL,'{"id":"chat_aaaaaaaaaaaaaaaaaaaaaaaaaaaaaa/a","object":"conversation.message","created_at":1798769315,"message":{"role":"assistant","content":"That is all.","reasoning":"","figures":{}}}');
INSERT INTO "records" VALUES(1798769315011408,'chat_aaaaaaaaaaaaaaaaaaaaaaaaaaaaaa','name:ada','conversation',NULL,NULL,'{"id":"chat_aaaaaaaaaaaaaaaaaaaaaaaaaaaaaa","object":"conversation","created_at":1798769314,"title":"key-ada asks \"why?\" \\ \u0000 \u00e9 \ud83c\udf0d","updated_at":1798769315}');
INSERT INTO "records" VALUES(1798769315027582,'chat_eeeeeeeeeeeeeeeeeeeeeeeeeeeeee','name:ada','conversation',NULL,NULL,'{"id":"chat_eeeeeeeeeeeeeeeeeeeeeeeeeeeeee","object":"conversation","created_at":1798769315,"title":"Empty","updated_at":1798769315}');
INSERT INTO "records" VALUES(1798769315064835,'deleted/chat_cccccccccccccccccccccccccccccc','name:ada','conversation.deleted',NULL,NULL,'{"id":"deleted/chat_cccccccccccccccccccccccccccccc","object":"conversation.deleted","created_at":1798769315}');
INSERT INTO "records" VALUES(1798769315121448,'chat_aaaaaaaaaaaaaaaaaaaaaaaaaaaaaa/z','name:bob','conversation.message','chat_aaaaaaaaaaaaaaaaaaaaaaaaaaaaaa',NULL,'{"id":"chat_aaaaaaaaaaaaaaaaaaaaaaaaaaaaaa/z","object":"conversation.message","created_at":1798769315,"message":{"role":"user","content":"key-bob asks \"why?\" \\ \u0000 \u00e9 \ud83c\udf0d\nSecond line","reasoning":"","figures":{}}}');
INSERT INTO "records" VALUES(1798769315140453,'chat_bbbbbbbbbbbbbbbbbbbbbbbbbbbbbb/z','name:bob','conversation.message','chat_bbbbbbbbbbbbbbbbbbbbbbbbbbbbbb',NULL,'{"id":"chat_bbbbbbbbbbbbbbbbbbbbbbbbbbbbbb/z","object":"conversation.message","created_at":1798769315,"message":{"role":"user","content":"Another chat","reasoning":"","figures":{}}}');
INSERT INTO "records" VALUES(1798769315140473,'chat_bbbbbbbbbbbbbbbbbbbbbbbbbbbbbb','name:bob','conversation',NULL,NULL,'{"id":"chat_bbbbbbbbbbbbbbbbbbbbbbbbbbbbbb","object":"conversation","created_at":1798769315,"title":"Another chat","updated_at":1798769315}');
INSERT INTO "records" VALUES(1798769315178431,'chat_aaaaaaaaaaaaaaaaaaaaaaaaaaaaaa/y','name:bob','conversation.dropped','chat_aaaaaaaaaaaaaaaaaaaaaaaaaaaaaa',NULL,'{"id":"chat_aaaaaaaaaaaaaaaaaaaaaaaaaaaaaa/y","object":"conversation.dropped","created_at":1798769315}');
INSERT INTO "records" VALUES(1798769315178501,'chat_aaaaaaaaaaaaaaaaaaaaaaaaaaaaaa/key-bob','name:bob','conversation.message','chat_aaaaaaaaaaaaaaaaaaaaaaaaaaaaaa',NULL,'{"id":"chat_aaaaaaaaaaaaaaaaaaaaaaaaaaaaaa/key-bob","object":"conversation.message","created_at":1798769315,"message":{"role":"assistant","content":"Because.","reasoning":"Hm.","figures":{"tokens_per_second":9.123456789012344,"tokens":3}}}');
INSERT INTO "records" VALUES(1798769315194845,'chat_aaaaaaaaaaaaaaaaaaaaaaaaaaaaaa/b','name:bob','conversation.message','chat_aaaaaaaaaaaaaaaaaaaaaaaaaaaaaa',NULL,'{"id":"chat_aaaaaaaaaaaaaaaaaaaaaaaaaaaaaa/b","object":"conversation.message","created_at":1798769315,"message":{"role":"user","content":"And?","reasoning":"","figures":{}}}');
INSERT INTO "records" VALUES(1798769315194893,'chat_aaaaaaaaaaaaaaaaaaaaaaaaaaaaaa/a','name:bob','conversation.message','chat_aaaaaaaaaaaaaaaaaaaaaaaaaaaaaa',NULL,'{"id":"chat_aaaaaaaaaaaaaaaaaaaaaaaaaaaaaa/a","object":"conversation.message","created_at":1798769315,"message":{"role":"assistant","content":"That is all.","reasoning":"","figures":{}}}');
INSERT INTO "records" VALUES(1798769315194905,'chat_aaaaaaaaaaaaaaaaaaaaaaaaaaaaaa','name:bob','conversation',NULL,NULL,'{"id":"chat_aaaaaaaaaaaaaaaaaaaaaaaaaaaaaa","object":"conversation","created_at":1798769315,"title":"key-bob asks \"why?\" \\ \u0000 \u00e9 \ud83c\udf0d","updated_at":1798769315}');
INSERT INTO "records" VALUES(1798769315210186,'chat_eeeeeeeeeeeeeeeeeeeeeeeeeeeeee','name:bob','conversation',NULL,NULL,'{"id":"chat_eeeeeeeeeeeeeeeeeeeeeeeeeeeeee","object":"conversation","created_at":1798769315,"title":"Empty","updated_at":1798769315}');
INSERT INTO "records" VALUES(1798769315254552,'deleted/chat_cccccccccccccccccccccccccccccc','name:bob','conversation.deleted',NULL,NULL,'{"id":"deleted/chat_cccccccccccccccccccccccccccccc","object":"conversation.deleted","created_at":1798769315}');
CREATE TABLE responses (
            id TEXT PRIMARY KEY,
            expires_at REAL NOT NULL,
            last_item BLOB REFERENCES items (key),
            num_inputs INTEGER NOT NULL,
            body TEXT NOT NULL
        , owner TEXT NOT NULL DEFAULT '*');
CREATE INDEX items_by_previous ON items (previous);
CREATE INDEX responses_by_expiry ON responses (expires_at);
CREATE INDEX responses_by_last_item ON responses (last_item);
CREATE INDEX records_in_parent ON records (parent, kind);
COMMIT;
